"""What snapshots and a kill -9 cost, on SmolLM2-135M with dp 2 and ZeRO 3."""

import os
import signal
import statistics
import time
from typing import Any

from product import QUICKSTART, Product, temporary_product

SETTINGS = ["policy.parallel={dp: 2, zero: 3}", "checkpoint.every=0"]
# The first two steps and their successors wait for the snapshots' memory to be allocated.
FIRST_STEPS, QUIET_STEPS = 3, 5


def start(product: Product, *settings: str) -> Any:
    del product.env["HF_HUB_OFFLINE"]
    product.job = QUICKSTART
    return product.start_endless_run(*SETTINGS, *settings)


def await_line(run: Any, start: str) -> str:
    return str(next(line for line in run.stdout if line.startswith(start)))


def quiet_steps(product: Product, run: Any) -> list[dict[str, float]]:
    for _ in range(FIRST_STEPS + QUIET_STEPS - 1):
        await_line(run, "step")
    return list(product.metrics()[FIRST_STEPS : FIRST_STEPS + QUIET_STEPS])


def median(steps: list[dict[str, float]], timing: str) -> float:
    return statistics.median(step[f"timing_s/{timing}"] for step in steps)


def time_kills(product: Product, run: Any) -> None:
    for victims in ([("policy", 1)], [("driver", 0)], [("policy", 0), ("policy", 1)]):
        pids = [product.pid_of(*victim) for victim in victims]
        start = time.monotonic()
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        said = await_line(run, "recovered").strip()
        await_line(run, "training for")
        seconds = time.monotonic() - start
        names = " and ".join(f"{role}/{rank}" for role, rank in victims)
        print(f"kill -9 of {names}: training after {seconds:.1f} s ({said})", flush=True)
        await_line(run, "step")


def main() -> None:
    with temporary_product() as product:
        without = median(quiet_steps(product, start(product, "recovery.snapshots=false")), "step")
    with temporary_product() as product:
        run = start(product)
        steps = quiet_steps(product, run)
        step, wait = median(steps, "step"), max(step["timing_s/snapshot"] for step in steps)
        print(f"a step: {step:.2f} s, which is {step / without:.3f} times one without snapshots")
        print(f"the longest wait for a snapshot: {wait:.4f} s, {wait / step:.2%} of a step")
        time_kills(product, run)


if __name__ == "__main__":
    main()
