"""A step of supervised fine-tuning on GSM8K: beside TRL's, and with LoRA beside full training."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from peer import KEEP_FREED_MEMORY, fetch_model, ratios, run_peer, spread
from product import REAL_MODEL, read_lines, temporary_product

STEPS = 4
ROWS_PER_STEP = 8
TRL_SETTINGS = [{"per_device_train_batch_size": size} for size in (1, 4)]


def write_job(gsm8k: Path, folder: Path) -> dict[str, Any]:
    rows = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in read_lines(gsm8k)[: STEPS * ROWS_PER_STEP]
    ]
    data = folder / "rows.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    return {
        "algorithm": "sft",
        "model": str(fetch_model(REAL_MODEL)),
        "steps": STEPS,
        "device": "cpu",
        "precision": "fp32",
        "data": {"train": str(data), "prompts_per_step": ROWS_PER_STEP, "shuffle": False},
        "optimizer": {"lr": 1e-5},
    }


def run_own(job: dict[str, Any], *overrides: str) -> tuple[list[dict[str, float]], int]:
    """Returns the metrics of each step, and the bytes of the last checkpoint."""
    with temporary_product() as product:
        product.job.write_text(json.dumps(job))
        product.call("run", product.job, *overrides, "--out", product.out, patience=3600)
        files = (product.out / f"checkpoints/step-{STEPS}").iterdir()
        return product.metrics(), sum(file.stat().st_size for file in files)


def timed(steps: list[dict[str, float]]) -> list[float]:
    """The first step only warms up."""
    return [step["timing_s/step"] for step in steps[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="openai/grade-school-math's train.jsonl")
    parser.add_argument("--trl", type=json.loads, nargs="*", default=TRL_SETTINGS, help="as JSON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(options.gsm8k, Path(folder))
        full, full_bytes = run_own(job)
        print(
            f"rankherd: {spread(timed(full))} s, first loss {full[0]['train/loss']:.4f}", flush=True
        )
        for settings in options.trl:
            trl = run_peer("trl_sft.py", *map(json.dumps, (job, settings)), env=KEEP_FREED_MEMORY)
            print(
                f"{trl['versions']} with {settings}: {spread(trl['seconds'][1:])} s, first loss"
                f" {trl['losses'][0]:.4f}; rankherd is {ratios(trl['seconds'][1:], timed(full))}"
                " times as fast",
                flush=True,
            )
        lora, lora_bytes = run_own(job, "policy.lora={rank: 16}")
    held = lora[-1]["perf/memory_gb/held"] / full[-1]["perf/memory_gb/held"]
    print(
        f"LoRA of rank 16: {ratios(timed(full), timed(lora))} times as fast as full training, with"
        f" {held:.1%} of its state between steps and {lora_bytes / full_bytes:.1%} of its"
        " checkpoint"
    )


if __name__ == "__main__":
    main()
