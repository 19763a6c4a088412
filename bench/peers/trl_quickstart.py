"""Trains the quickstart's task with TRL: trl_quickstart.py DATA SEED OUT.json.

It runs in the `peers` environment, and writes each step's mean reward.
"""

import json
import sys
import tempfile
from pathlib import Path

import yaml
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl_rewards import correct

QUICKSTART = Path(__file__).resolve().parents[2] / "examples/quickstart.yaml"


def train(data: Path, seed: int, scratch: str) -> list[float]:
    job = yaml.safe_load(QUICKSTART.read_text())
    samples = job["grpo"]["samples_per_prompt"]
    settings = GRPOConfig(
        output_dir=scratch,
        seed=seed,
        max_steps=job["steps"],
        num_generations=samples,
        per_device_train_batch_size=job["data"]["prompts_per_step"] * samples,
        max_completion_length=job["rollout"]["max_new_tokens"],
        learning_rate=job["optimizer"]["lr"],
        # rankherd's defaults, where TRL's differ.
        lr_scheduler_type="constant",
        weight_decay=0.01,
        beta=0.001,
        use_bias_correction_kl=False,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list([json.loads(line) for line in data.read_text().splitlines()])
    trainer = GRPOTrainer(job["model"], correct, args=settings, train_dataset=rows)
    trainer.train()
    return [step["reward"] for step in trainer.state.log_history if "reward" in step]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rewards = train(Path(sys.argv[1]), int(sys.argv[2]), folder)
    Path(sys.argv[3]).write_text(json.dumps(rewards))
