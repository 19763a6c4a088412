"""Causes random faults in real jobs of four policy ranks, and times each one's report.

A fault is timed from the moment that it is caused until its line is in errors.jsonl.
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harm import Network, wedged
from product import (
    ENDLESS,
    Cluster,
    NetworkedCluster,
    Product,
    labels,
    parse_time,
    temporary_product,
    wait_for,
)

PROGRESS, FROZEN, NODE = 3, 6, 3
# By fault: the kind of its error, and the seconds within which that is promised.
PROMISES = {
    "SIGKILL": ("WORKER_CRASHED", 0.25),
    "SIGSEGV": ("WORKER_CRASHED", 0.25),
    "exception": ("ACTOR_EXCEPTION", 0.25),
    "oom": ("OUT_OF_MEMORY", 0.25),
    "device_error": ("DEVICE_ERROR", 1),
    "SIGSTOP": ("WORKER_FROZEN", 5),
    "wedge": ("WORKER_FROZEN", FROZEN + 1),
    "skip_collective": ("COLLECTIVE_MISMATCH", 2),
    "wrong_shape": ("COLLECTIVE_MISMATCH", 2),
    "hang": ("WORKER_HUNG", PROGRESS + 2),
    "non_finite": ("NON_FINITE", 0.25),
    "agent killed": ("NODE_LOST", NODE + 1),
    "node cut off": ("NODE_LOST", NODE + 1),
    "link cut": ("NETWORK_FAULT", PROGRESS + 5),
}
NETWORK_FAULTS = {"node cut off", "link cut"}
DRILLS = {
    "exception",
    "oom",
    "device_error",
    "skip_collective",
    "wrong_shape",
    "hang",
    "non_finite",
}
RANKS = {"policy": 4, "reference": 2, "rollout": 2, "reward": 1, "driver": 1}
SEPARATE = ["placement=separate", "reference.parallel.dp=2", "rollout.parallel.dp=2"]


@dataclass
class Outcome:
    right: bool
    seconds: float
    cleanup: float


class Trial:
    def __init__(self, product: Product, network: Any, fault: str, dice: random.Random) -> None:
        self._fault, self._network, self._dice = fault, network, dice
        separate = dice.random() < 0.4
        roles = list(RANKS)[: 3 if fault == "device_error" else None]
        if fault in ("skip_collective", "wrong_shape", "non_finite"):
            roles = ["policy", "rollout"] if separate and fault != "non_finite" else ["policy"]
        self._role = dice.choice(roles)
        self._rank = dice.randrange(RANKS[self._role] if separate or RANKS[self._role] == 1 else 4)
        self._node = dice.choice(["n0", "n1"])
        self._description = f"{fault}, {self._role}/{self._rank}, {self._node}, separate={separate}"

        self._product = product
        slots = 4 if separate else 2
        self._cluster = (
            NetworkedCluster(self._product, network, slots)
            if network
            else Cluster(self._product, slots)
        )
        self._arguments = [
            ENDLESS,
            "policy.parallel.dp=4",
            f"timeouts={{progress: {PROGRESS}, frozen: {FROZEN}, node: {NODE}}}",
            *(SEPARATE if separate else []),
        ]

    @contextlib.contextmanager
    def _harm(self, pid: int) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self._fault == "wedge":
                undo.enter_context(wedged(pid))
            elif self._fault == "agent killed":
                self._cluster.agents[self._node].kill()
            elif self._fault == "node cut off":
                self._network.plug(self._node, False)
                undo.callback(self._network.plug, self._node, True)
            elif self._fault == "link cut":
                self._network.link_nodes(False)
                undo.callback(self._network.link_nodes, True)
            else:
                os.kill(pid, signal.Signals[self._fault])
            yield

    def _await_report(self) -> float:
        errors = self._product.out / "errors.jsonl"
        give_up = time.time() + 120
        while not (errors.exists() and errors.stat().st_size) and time.time() < give_up:
            time.sleep(0.002)
        return time.time()

    def _cause(self) -> tuple[float, float]:
        """When the fault was caused, and when it was reported."""
        if self._fault in DRILLS:
            drill = f"{self._fault}:{self._role}/{self._rank}@{self._dice.randint(1, 8)}"
            self._cluster.submit(*self._arguments, "--inject", drill)
            reported = self._await_report()
            logs = "".join(log.read_text() for log in self._product.folder.glob("n?/logs/*/*.log"))
            last = [line for line in logs.splitlines() if " injecting " in line][-1]
            return parse_time(last.split()[0]).timestamp(), reported
        job = self._cluster.submit(*self._arguments)
        wait_for(lambda: self._cluster.job(job)["step"] > 0)
        pid = self._product.pid_of(self._role, self._rank)
        time.sleep(self._dice.random() / 2)
        caused = time.time()
        with self._harm(pid):
            return caused, self._await_report()

    def _names_the_culprit(self, error: Any) -> bool:
        everyone = error["culprits"] + error["affected"]
        if self._fault == "link cut":
            return {actor["node"] for actor in error["culprits"]} == {"n0", "n1"}
        if PROMISES[self._fault][0] == "NODE_LOST":
            guilty = [actor for actor in everyone if actor["node"] == self._node]
        else:
            guilty = [a for a in everyone if (a["role"], a["rank"]) == (self._role, self._rank)]
        if self._fault not in DRILLS:
            guilty = [actor for actor in everyone if actor["pid"] in {g["pid"] for g in guilty}]
        return bool(guilty) and bool(labels(error["culprits"]) == labels(guilty))

    def run(self) -> Outcome:
        caused, reported = self._cause()
        error = self._product.await_error()
        wait_for(lambda: not self._product.job_processes())
        cleanup = time.time() - reported
        self._product.only_error()
        right = error["kind"] == PROMISES[self._fault][0] and self._names_the_culprit(error)
        if not right or reported - caused > PROMISES[self._fault][1]:
            said = f"{error['kind']} after {reported - caused:.2f} s: {error['summary']}"
            print(f"{self._description}: {said}", file=sys.stderr)
        return Outcome(right, reported - caused, cleanup)


def print_table(outcomes: dict[str, list[Outcome]]) -> None:
    print(f"timeouts: progress {PROGRESS} s, frozen {FROZEN} s, node {NODE} s")
    print(
        "| Fault | Kind | Runs | Right culprit | Median | Longest | Promised |\n" + "|---" * 7 + "|"
    )
    for fault, (kind, promised) in PROMISES.items():
        if runs := outcomes[fault]:
            seconds = [run.seconds for run in runs]
            right = statistics.mean(run.right for run in runs)
            print(
                f"| {fault} | `{kind}` | {len(runs)} | {right:.0%} "
                f"| {statistics.median(seconds):.2f} s | {max(seconds):.2f} s | {promised} s |"
            )
    # A node that is cut off hears of the error only once it is plugged in again.
    cleanups = [
        run.cleanup for fault in outcomes.keys() - {"node cut off"} for run in outcomes[fault]
    ]
    if cleanups:
        median, longest = statistics.median(cleanups), max(cleanups)
        print(f"Until all processes are gone: median {median:.2f} s, longest {longest:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=PROMISES, action="append")
    options = parser.parse_args()
    dice = random.Random(options.seed)
    faults = options.only or list(PROMISES)
    if not Network.possible():
        print("no right to make network namespaces, so no network is cut", file=sys.stderr)
        faults = [fault for fault in faults if fault not in NETWORK_FAULTS]

    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    for fault in dice.choices(faults, k=options.count):
        # Half of the others run over TCP too, and half over shared memory.
        networked = fault in NETWORK_FAULTS or (dice.random() < 0.5 and Network.possible())
        hosts = Network() if networked else contextlib.nullcontext()
        with hosts as network, temporary_product() as product:
            outcomes[fault].append(Trial(product, network, fault, dice).run())
    print_table(outcomes)
    sys.exit(not all(run.right for runs in outcomes.values() for run in runs))


if __name__ == "__main__":
    main()
