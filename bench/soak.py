"""A long job with random faults: does it end as an undisturbed one does, and does anything leak?"""

import argparse
import contextlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
from outcomes import outcome
from product import Cluster, Product, temporary_product, wait_for

STEP_SECONDS = 1
SAMPLES_PER_STEP = 15
# It waits, so the run's length does not depend on the machine.
REWARD = f"""
import os, time
def score(source, text, truth):
    time.sleep({STEP_SECONDS / SAMPLES_PER_STEP} if os.environ.get("PACED") else 0)
    return len(text)
"""
LAYOUT = ["policy.parallel.dp=2", "placement=separate", "rollout.max_new_tokens=4"]
VICTIMS = [("policy", 0), ("policy", 1), ("rollout", 0), ("reference", 0), ("driver", 0)]


def descriptors(product: Product) -> int:
    return sum(process.num_fds() for process in product.processes())


def holdings(product: Product) -> str:
    processes = product.processes()
    files = descriptors(product)
    memory = sum(process.memory_info().rss for process in processes) / 2**20
    segments = len(Path("/proc/sysvipc/shm").read_text().splitlines()) - 1
    segments += len(list(Path("/dev/shm").iterdir()))
    return f"{len(processes)} processes, {files} descriptors, {segments} segments, {memory:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--gap", type=int, default=60, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    steps = round(options.minutes * 60 / STEP_SECONDS)
    with temporary_product() as product:
        cluster = Cluster(product, slots=3)
        arguments = [*LAYOUT, f"steps={steps}", product.python_reward(REWARD)]
        idle = descriptors(product)
        print("before the job:", holdings(product), flush=True)
        job = cluster.submit(*arguments, "recovery.max_restarts=3", "env.PACED=1")
        due, gaps = 0, (options.gap // 2, options.gap * 3 // 2)
        while (due := due + chance.randint(*gaps) // STEP_SECONDS) < steps - 3:
            while (status := cluster.job(job))["step"] < due:
                if "ended" in status:
                    sys.exit(f"the job ended early: {status.get('error')}")
                time.sleep(0.2)
            time.sleep(chance.random() * STEP_SECONDS)
            role, rank = chance.choice(VICTIMS)
            sent = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
            with contextlib.suppress(psutil.NoSuchProcess):
                print(f"step {due}: {holdings(product)}; {sent.name} to {role}/{rank}", flush=True)
            os.kill(product.pid_of(role, rank), sent)
        state = cluster.await_end(job)["state"]
        # An agent closes a process's descriptors a moment after its end.
        wait_for(lambda: not product.job_processes() and descriptors(product) <= idle)
        print("after the job:", holdings(product))
        goodput = product.metrics()[-1]["perf/goodput"]
        faults = len(product.errors())
        print(f"{state} after {faults} faults, with {goodput:.1%} of its time in kept steps")

        calm = product.folder / "undisturbed"
        product.call("submit", product.job, *arguments, "--out", calm, "--wait", patience=3600)
        if outcome(product.out) != outcome(calm):
            sys.exit("it differs from the undisturbed run")
        print("its weights, samples and metrics are those of the undisturbed run")


if __name__ == "__main__":
    main()
