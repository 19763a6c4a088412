"""For how long a save holds up training, on SmolLM2-135M with dp 2, and how long a resume takes."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from product import ROOT, Product, read_lines

STEPS = 10
JOB = [ROOT / "examples/quickstart.yaml", "policy.parallel.dp=2"]


def seconds_until(product: Product, start_of_line: str, *arguments: object) -> float:
    start = time.monotonic()
    run = product.start("run", *JOB, *arguments, "--out", product.out)
    next(line for line in run.stdout if line.startswith(start_of_line))
    seconds = time.monotonic() - start
    product.finish(run, patience=1800)
    return seconds


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Product(Path(folder))) as product,
    ):
        del product.env["HF_HUB_OFFLINE"]
        fresh = seconds_until(product, "training for", f"steps={STEPS}", "checkpoint.every=2")
        steps = read_lines(product.out / "metrics.jsonl")
        saves = [step["timing_s/save_checkpoint"] for step in steps if step["step"] % 2 == 0]
        # Those that follow a save share the cores with its writing.
        quiet, writing = (
            statistics.median(step["timing_s/step"] for step in steps[first::2]) for first in (1, 2)
        )
        print(f"a step: {quiet:.2f} s, or {writing:.2f} s while a save is written")
        for name, seconds in (("median", statistics.median(saves)), ("longest", max(saves))):
            print(f"a save blocks for, {name}: {seconds:.2f} s, {seconds / quiet:.1%} of a step")
        resumed = seconds_until(product, "training for", f"steps={STEPS + 1}", "--resume")
        print(f"from the command to training: {fresh:.1f} s afresh, {resumed:.1f} s with --resume")


if __name__ == "__main__":
    main()
