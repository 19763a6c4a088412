"""TRL's trainer for one of rankherd's jobs."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

# rankherd's defaults, where TRL's differ.
DEFAULTS = {
    "lr_scheduler_type": "constant",
    "weight_decay": 0.01,
    "beta": 0.001,
    "use_bias_correction_kl": False,
    "bf16": False,
    "model_init_kwargs": {"dtype": "float32"},
    "gradient_checkpointing": False,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}


def train(
    job: dict[str, Any],
    data: Path,
    reward: Callable[..., Any],
    callbacks: list[Any] | None = None,
    **settings: Any,
) -> list[dict[str, float]]:
    """Returns what TRL has logged of each step."""
    samples = job["grpo"]["samples_per_prompt"]
    of_job = {
        "max_steps": job["steps"],
        "num_generations": samples,
        "per_device_train_batch_size": job["data"]["prompts_per_step"] * samples,
        "max_completion_length": job["rollout"]["max_new_tokens"],
        "learning_rate": job["optimizer"]["lr"],
    }
    rows = Dataset.from_list([json.loads(line) for line in data.read_text().splitlines()])
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(output_dir=scratch, **DEFAULTS | of_job | settings)
        trainer = GRPOTrainer(
            job["model"], reward, args=config, train_dataset=rows, callbacks=callbacks
        )
        trainer.train()
    return [step for step in trainer.state.log_history if "reward" in step]
