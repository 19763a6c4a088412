"""What a save and a kill -9 cost, on SmolLM2-135M with dp 2."""

import os
import signal
import statistics
import time

from product import QUICKSTART, Product, temporary_product

SETTINGS = ["steps=100", "policy.parallel.dp=2", "checkpoint.every=2"]
QUIET_STEPS = 7


def report_saves(product: Product) -> None:
    steps = product.metrics()[:QUIET_STEPS]
    # A step's line has the wait for the save before it, and shares the cores with its writing.
    quiet, writing = (
        statistics.median(step["timing_s/step"] for step in steps[first::2]) for first in (1, 2)
    )
    saves = [step["timing_s/save_checkpoint"] for step in steps[2::2]]
    print(f"a step: {quiet:.2f} s, or {writing:.2f} s while a save is written")
    for name, seconds in (("median", statistics.median(saves)), ("longest", max(saves))):
        print(f"a save blocks for, {name}: {seconds:.2f} s, {seconds / quiet:.1%} of a step")


def main() -> None:
    with temporary_product() as product:
        del product.env["HF_HUB_OFFLINE"]
        product.job = QUICKSTART
        run = product.start_endless_run(*SETTINGS)

        def await_line(start: str) -> str:
            return str(next(line for line in run.stdout if line.startswith(start)))

        for _ in range(QUIET_STEPS - 1):
            await_line("step")
        report_saves(product)
        for victims in ([("policy", 1)], [("driver", 0)], [("policy", 0), ("policy", 1)]):
            pids = [product.pid_of(*victim) for victim in victims]
            start = time.monotonic()
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            said = await_line("recovered").strip()
            await_line("training for")
            seconds = time.monotonic() - start
            names = " and ".join(f"{role}/{rank}" for role, rank in victims)
            print(f"kill -9 of {names}: training after {seconds:.1f} s ({said})")
            for _ in range(2):
                await_line("step")


if __name__ == "__main__":
    main()
