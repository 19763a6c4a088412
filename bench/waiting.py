"""The share of a core that each process uses while its job waits for a rank that hangs.

The hung rank only keeps its heartbeat and its watchdog going, so its share is what those cost.
"""

import time
from pathlib import Path

import psutil
from product import temporary_product

SECONDS = 20


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def main() -> None:
    with temporary_product() as product:
        run = product.start_endless_run("policy.parallel.dp=4", "--inject", "hang:policy/1@2")
        next(line for line in run.stdout if "has made no progress" in line)
        pids = {
            "a rank that waits in an all-reduce": product.pid_of("policy", 0),
            "the rank that hangs": product.pid_of("policy", 1),
            "the driver": product.pid_of("driver"),
            **{
                f"the {child.cmdline()[1]}": child.pid
                for child in psutil.Process(run.pid).children()
            },
        }
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(SECONDS)
        for name, pid in pids.items():
            print(f"{name:36} {(cpu_seconds(pid) - before[name]) / SECONDS:.2%}")


if __name__ == "__main__":
    main()
