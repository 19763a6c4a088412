"""Times TRL's steps: trl_step.py JOB SETTINGS. Both are JSON, the second for GRPOConfig."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from results import hand_back
from trl_job import train
from trl_rewards import correct


class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
    """TRL's own `step_time` leaves out the optimizer."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)


if __name__ == "__main__":
    job, settings = map(json.loads, sys.argv[1:])
    rollout = job["rollout"]
    samples = job["data"]["prompts_per_step"] * job["grpo"]["samples_per_prompt"]
    stopwatch = Stopwatch()
    least_tokens = rollout["max_new_tokens"] if rollout["ignore_eos"] else 0
    of_job = {
        "use_cpu": job["device"] == "cpu",
        "bf16": job["precision"] == "bf16",
        "shuffle_dataset": False,
        "generation_kwargs": {"min_new_tokens": least_tokens},
        "gradient_accumulation_steps": samples // settings["per_device_train_batch_size"],
    }
    steps = train(job, Path(job["data"]["train"]), correct, [stopwatch], **of_job | settings)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    hand_back(
        versions=f"TRL {trl.__version__} on PyTorch {torch.__version__}",
        seconds=stopwatch.seconds,
        lengths=[step["completions/mean_length"] for step in steps],
        peak_bytes=resident if job["device"] == "cpu" else torch.cuda.max_memory_allocated(),
    )
