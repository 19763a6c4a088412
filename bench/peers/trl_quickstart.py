"""Trains the quickstart's task with TRL: trl_quickstart.py DATA SEED OUT.json.

It runs in the `peers` environment, and writes each step's mean reward.
"""

import json
import sys
from pathlib import Path

import yaml
from trl_job import train
from trl_rewards import correct

QUICKSTART = Path(__file__).resolve().parents[2] / "examples/quickstart.yaml"

if __name__ == "__main__":
    job = yaml.safe_load(QUICKSTART.read_text())
    steps = train(job, Path(sys.argv[1]), correct, seed=int(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps([step["reward"] for step in steps]))
