"""Trains with TRL, and hands back each step's mean reward: trl_quickstart.py JOB.yaml DATA SEED."""

import sys
from pathlib import Path

import yaml
from results import hand_back
from trl_job import train
from trl_rewards import correct

if __name__ == "__main__":
    job, data, seed = sys.argv[1:]
    steps = train(yaml.safe_load(Path(job).read_text()), Path(data), correct, seed=int(seed))
    hand_back(rewards=[step["reward"] for step in steps])
