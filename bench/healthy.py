"""Runs healthy jobs, one after another, beside four busy loops, and counts false errors.

The timeouts are far below their defaults, so that a false error has every chance.
"""

import argparse
import contextlib
import itertools
import subprocess
import sys
import time

from product import Cluster, read_lines, temporary_product

TIMEOUTS = "timeouts={progress: 5s, frozen: 5s, node: 3s}"
LAYOUTS = [
    ["policy.parallel.dp=4"],
    ["policy.parallel.dp=2", "placement=separate", "reference.parallel.dp=1"],
    ["policy.parallel.dp=3", "grpo.mini_batch_prompts=1", "policy.micro_batch_tokens=64"],
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    end = time.monotonic() + 60 * parser.parse_args().minutes
    jobs = steps = errors = warnings = 0
    with temporary_product() as product, contextlib.ExitStack() as stack:
        for _ in range(4):
            # The kernel may share the cores out by session, and each worker has its own.
            loop = [sys.executable, "-c", "while True: pass"]
            stack.callback(subprocess.Popen(loop, start_new_session=True).kill)
        Cluster(product, slots=2)
        for layout in itertools.takewhile(
            lambda _: time.monotonic() < end, itertools.cycle(LAYOUTS)
        ):
            out = product.folder / f"run-{jobs}"
            job = product.start(
                "submit", product.job, "steps=100", TIMEOUTS, *layout, "--out", out, "--wait"
            )
            output = job.communicate()[1]
            jobs += 1
            warnings += output.count("warning:")
            if job.returncode == 0:
                steps += len(read_lines(out / "metrics.jsonl"))
            else:
                errors += 1
                print(output, file=sys.stderr)
    print(f"{jobs} jobs, {steps} steps, {errors} errors, {warnings} warnings of a suspect")
    sys.exit(errors > 0)


if __name__ == "__main__":
    main()
