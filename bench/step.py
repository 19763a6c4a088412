"""Time and memory of a GRPO step on GSM8K prompts, in TRL and in rankherd, in turn."""

import argparse
import contextlib
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from peer import fetch_model, run_peer
from product import ROOT, Product, read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8
Job = dict[str, Any]


class Case(NamedTuple):
    prompts: int
    new_tokens: int
    ignore_eos: bool


class Result(NamedTuple):
    """The lists have an item for each step."""

    seconds: list[float]
    lengths: list[float]
    peak_bytes: int


CASES = {"fixed": Case(4, 64, ignore_eos=True), "ragged": Case(8, 256, ignore_eos=False)}


def conversations(gsm8k: Path) -> str:
    rows = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "answer": row["answer"].rpartition("####")[2].replace(",", "").strip(),
        }
        for row in read_lines(gsm8k)
    ]
    return "\n".join(map(json.dumps, rows))


def job_for(case: Case, data: Path, steps: int, precision: str) -> Job:
    return {
        "model": MODEL,
        "steps": steps,
        "precision": precision,
        "data": {"train": str(data), "prompts_per_step": case.prompts, "shuffle": False},
        "reward": [{"python": f"{ROOT}/examples/trl_rewards.py:correct"}],
        "grpo": {"samples_per_prompt": SAMPLES},
        "optimizer": {"lr": 1e-6},
        "rollout": {"max_new_tokens": case.new_tokens, "ignore_eos": case.ignore_eos},
        "checkpoint": {"every": 0},
    }


def run_trl(product: Product) -> Result:
    out = product.folder / "trl.json"
    run_peer("trl_step.py", product.job, out)
    return Result(**json.loads(out.read_text()))


def run_own(product: Product, count: int) -> Result:
    """The job is endless, so that its processes are there to be measured."""
    del product.env["HF_HUB_OFFLINE"]
    run = product.start_endless_run()
    for _ in range(count - 1):
        next(line for line in run.stdout if line.startswith("step"))
    steps = read_lines(product.out / "metrics.jsonl")[:count]
    return Result(
        [step["timing_s/step"] for step in steps],
        [step["response_length/mean"] for step in steps],
        product.peak_bytes(),
    )


def report(trl: Result, own: Result) -> None:
    """The first step warms up, and is left out."""
    for name, result in (("TRL", trl), ("rankherd", own)):
        print(
            f"  {name}: {statistics.median(result.seconds[1:]):.1f} s a step, responses of "
            f"{statistics.mean(result.lengths[1:]):.0f} tokens, {result.peak_bytes / 1e9:.2f} GB"
        )
    ratios = [theirs / ours for theirs, ours in zip(trl.seconds[1:], own.seconds[1:], strict=True)]
    print(
        f"  {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}),"
        f" with {own.peak_bytes / trl.peak_bytes:.2f} times the memory",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="train.jsonl of openai/grade-school-math")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, choices=range(1, 21), default=3, metavar="1..20")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_args()
    fetch_model(MODEL)
    for name in options.cases:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Product(Path(folder))) as product,
        ):
            data = product.write("rows.jsonl", conversations(options.gsm8k))
            job = job_for(CASES[name], data, options.steps + 1, options.precision)
            product.job.write_text(json.dumps(job))
            trl, own = run_trl(product), run_own(product, job["steps"])
        print(f"{name}, in {options.precision}:")
        report(trl, own)


if __name__ == "__main__":
    main()
