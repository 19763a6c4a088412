"""Measures the memory of generation at two lengths, for models without full attention.

The layers with full attention are left out of each shape, because their cache has to grow. A model
with only such layers is measured beside them.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from product import temporary_product
from workload import SAMPLES, SHAPES, positive, write_random_model

LAYERS = 2
KINDS = {
    "full_attention": "gemma3-100m",
    "sliding_attention": "gemma3-100m",
    "linear_attention": "qwen3.5-100m",
}


def generation_bytes(model: Path, new_tokens: int) -> float:
    """Returns the peak of the tensors that a step's generation adds to those that the job holds."""
    with temporary_product() as product:
        job: dict[str, Any] = {
            "model": str(model),
            "steps": 1,
            "device": "cpu",
            "data": {
                "train": str(product.write_rows("rows.jsonl", [{"prompt": "2 3 5 7"}])),
                "prompts_per_step": 1,
            },
            # No response earns this reward, so nothing is trained.
            "reward": [{"builtin": "regex", "pattern": "x"}],
            "grpo": {"samples_per_prompt": SAMPLES, "kl_coef": 0},
            "rollout": {"max_new_tokens": new_tokens, "ignore_eos": True},
            "checkpoint": {"every": 0},
        }
        product.job.write_text(json.dumps(job))
        product.finish(product.start("run", product.job, "--out", product.out), patience=3600)
        (step,) = product.metrics()
    return float(step["perf/memory_gb/generate"] - step["perf/memory_gb/held"]) * (1 << 30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=positive, default=200, help="the shorter length")
    lengths = [factor * parser.parse_args().tokens for factor in (1, 10)]
    for kind, shape in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            changes = {"num_hidden_layers": LAYERS, "layer_types": [kind] * LAYERS}
            write_random_model(Path(folder), SHAPES[shape] | changes | {"vocab_size": 512}, "cpu")
            short, long = (generation_bytes(Path(folder), length) for length in lengths)
        print(
            f"{kind}: {short / 1e6:.1f} MB with {lengths[0]} tokens,"
            f" {long / 1e6:.1f} MB with {lengths[1]}, which is {long / short:.2f} times as much",
            flush=True,
        )


if __name__ == "__main__":
    main()
