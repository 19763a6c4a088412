"""Writes tests/fixtures/dpo.json: the losses and gradients of TRL's DPOTrainer over three steps.

    unshare --net --map-root-user PEERS/bin/python tests/oracle/make_dpo.py

PEERS is the environment of environments/peers.txt.
"""

import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = FIXTURES / "qwen2"
BETA, RATE = 0.1, 1e-3
ROWS = [
    {"prompt": "What is 2 + 3?", "chosen": " It is 5.", "rejected": " 6"},
    {"prompt": "Count to three:", "chosen": " one, two, three", "rejected": " one, three, two"},
    {"prompt": "Say hello.", "chosen": " hello", "rejected": " I would rather not say that."},
]


class Recorder(TrainerCallback):
    """Keeps the first entries of each gradient, and its norm."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(
            {
                name: {"first": own.grad.flatten()[:4].tolist(), "norm": own.grad.norm().item()}
                for name, own in model.named_parameters()
            }
        )


def main():
    recorder = Recorder()
    with tempfile.TemporaryDirectory() as scratch:
        config = DPOConfig(
            scratch,
            beta=BETA,
            max_steps=3,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            weight_decay=0,
            max_grad_norm=1e9,
            per_device_train_batch_size=len(ROWS),
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            report_to="none",
            save_strategy="no",
        )
        trainer = DPOTrainer(
            str(MODEL),
            args=config,
            train_dataset=Dataset.from_list(ROWS),
            processing_class=AutoTokenizer.from_pretrained(MODEL),
            callbacks=[recorder],
        )
        trainer.train()
    steps = [
        {"loss": line["loss"], "margin": line["rewards/margins"], "gradients": gradients}
        for line, gradients in zip(trainer.state.log_history, recorder.steps, strict=False)
    ]
    fixture = {"trl": version("trl"), "beta": BETA, "lr": RATE, "rows": ROWS, "steps": steps}
    (FIXTURES / "dpo.json").write_text(json.dumps(fixture) + "\n")


if __name__ == "__main__":
    main()
