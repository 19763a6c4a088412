"""Times SFTTrainer's steps: trl_sft.py JOB SETTINGS. Both are JSON, the second for SFTConfig."""

import json
import sys
import tempfile
from pathlib import Path

import trl
from datasets import Dataset
from results import hand_back
from trl_step import Stopwatch

if __name__ == "__main__":
    job, settings = map(json.loads, sys.argv[1:])
    rows = [json.loads(line) for line in Path(job["data"]["train"]).read_text().splitlines()]
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as scratch:
        config = trl.SFTConfig(
            scratch,
            max_steps=job["steps"],
            gradient_accumulation_steps=job["data"]["prompts_per_step"]
            // settings["per_device_train_batch_size"],
            train_sampling_strategy="sequential",
            learning_rate=job["optimizer"]["lr"],
            lr_scheduler_type="constant",
            weight_decay=0.01,
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **settings,
        )
        trainer = trl.SFTTrainer(
            job["model"], config, train_dataset=Dataset.from_list(rows), callbacks=[stopwatch]
        )
        trainer.train()
    losses = [step["loss"] for step in trainer.state.log_history if "loss" in step]
    hand_back(versions=f"TRL {trl.__version__}", seconds=stopwatch.seconds, losses=losses)
