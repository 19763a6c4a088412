"""Times TRL's steps: trl_step.py JOB.json OUT.json. It runs in the `peers` environment."""

import json
import resource
import sys
from pathlib import Path

from trl_job import train
from trl_rewards import correct

if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    rollout, bf16 = job["rollout"], job["precision"] == "bf16"
    least_tokens = rollout["max_new_tokens"] if rollout["ignore_eos"] else 0
    steps = train(
        job,
        Path(job["data"]["train"]),
        correct,
        bf16=bf16,
        shuffle_dataset=False,
        generation_kwargs={"min_new_tokens": least_tokens},
        # A group at a time has the least padding.
        per_device_train_batch_size=job["grpo"]["samples_per_prompt"],
        gradient_accumulation_steps=job["data"]["prompts_per_step"],
    )
    result = {
        "seconds": [step["step_time"] for step in steps],
        "lengths": [step["completions/mean_length"] for step in steps],
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    Path(sys.argv[2]).write_text(json.dumps(result))
