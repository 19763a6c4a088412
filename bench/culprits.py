"""Causes random faults, one after another, in jobs that recover, and checks whom each error names.

Each job has four ranks under ZeRO 3 on two nodes. It must also lose no finished step.
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from product import ENDLESS, Cluster, Product, temporary_product, wait_for

FAULTS_OF_A_JOB = 25
SETTINGS = [
    "policy.parallel={dp: 4, zero: 3}",
    "precision=bf16",
    "rollout.max_new_tokens=2",
    "recovery.max_restarts=9",
    "timeouts.progress=5s",
]
# A job's first faults are drills, one for each rank, because only a drill can reach the weights.
DRILLS = {"corrupt": "SILENT_CORRUPTION", "device_error": "DEVICE_ERROR"}

# This maps the process id of each victim to the kind of error that should name it.
Victims = dict[int, str]


class Job:
    def __init__(self, product: Product, dice: random.Random) -> None:
        self._product, self._dice = product, dice
        self._cluster = Cluster(product, slots=2)
        self._drills = [
            (
                dice.choices(list(DRILLS), [5, 1])[0],
                dice.choice(["policy", "reference", "rollout"]),
                rank,
            )
            for rank in dice.sample(range(4), 4)
        ]
        flags = [
            f"--inject={kind}:{role}/{rank}@{step}"
            for step, (kind, role, rank) in enumerate(self._drills, 2)
        ]
        self._id = self._cluster.submit(ENDLESS, *SETTINGS, *flags)
        self._errors_seen = 0

    def _status(self) -> Any:
        status = self._cluster.job(self._id)
        if "ended" in status:
            sys.exit(f"a job has ended: {status['error']['summary']}. {status['error']['hint']}")
        return status

    def _await_a_step(self, after: int) -> None:
        wait_for(lambda: (now := self._status())["state"] == "RUNNING" and now["step"] > after)

    def _new_errors(self) -> list[Any]:
        """Waits until the job has recovered from every fault so far, and has gone on."""
        # The step under way may no longer need the last victim, but the one after it does.
        self._await_a_step(self._status()["step"] + 1)
        errors = self._product.out / "errors.jsonl"
        wait_for(
            lambda: (
                self._status()
                and errors.exists()
                and len(self._product.errors()) > self._errors_seen
            )
        )
        wait_for(lambda: self._status() and all("recovery" in e for e in self._product.errors()))
        self._await_a_step(self._product.errors()[-1]["recovery"].get("step", 0))
        found = self._product.errors()[self._errors_seen :]
        self._errors_seen += len(found)
        return list(found)

    def _pids(self) -> dict[tuple[str, int], int]:
        return {(a["role"], a["rank"]): a["pid"] for a in self._status()["actors"] if "pid" in a}

    def _signal(self, sent: signal.Signals, pids: Iterable[int]) -> Victims:
        pid = self._dice.choice(sorted(set(pids)))
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, sent)
        return {pid: "WORKER_CRASHED" if sent == signal.SIGKILL else "WORKER_FROZEN"}

    def _kill(self) -> Victims:
        return self._signal(signal.SIGKILL, self._pids().values())

    def _stop(self) -> Victims:
        return self._signal(signal.SIGSTOP, self._pids().values())

    def _lose_a_node(self) -> Victims:
        node = self._dice.choice(["n0", "n1"])
        actors = self._status()["actors"]
        self._cluster.agents[node].kill()
        self._product.finish(self._cluster.agents[node], status=-signal.SIGKILL)
        self._cluster.agents[node] = self._cluster.start_agent(node)
        return {actor["pid"]: "NODE_LOST" for actor in actors if actor["node"] == node}

    def _kill_twice(self) -> Victims:
        before = self._pids()
        first = self._signal(signal.SIGKILL, before.values())
        time.sleep(self._dice.choice([0, self._dice.random()]))
        # A job rightly gives up if the same actor dies twice in the same phase of a step.
        others = [pid for actor, pid in self._pids().items() if before.get(actor) not in first]
        return first | self._signal(signal.SIGKILL, others)

    def faults(self) -> Iterator[tuple[str, bool]]:
        """Yields the name of each fault, and whether all went right."""
        self._await_a_step(len(self._drills) + 1)
        errors = self._new_errors()
        for index, (kind, role, rank) in enumerate(self._drills):
            error = errors[index] if len(errors) == len(self._drills) else {"culprits": []}
            named = [(error["kind"], actor["role"], actor["rank"]) for actor in error["culprits"]]
            yield kind, report(named == [(DRILLS[kind], role, rank)], kind, errors)
        causes: dict[str, Callable[[], Victims]] = {
            "SIGKILL": self._kill,
            "two SIGKILLs": self._kill_twice,
            "agent killed": self._lose_a_node,
            "SIGSTOP": self._stop,
        }
        victims: Victims = {}
        for name in self._dice.choices(list(causes), [10, 5, 2, 1], k=FAULTS_OF_A_JOB - 4):
            time.sleep(self._dice.random() / 10)
            earlier, victims = victims, causes[name]()
            errors = self._new_errors()
            right = all(
                error["culprits"]
                and all(victims.get(actor["pid"]) == error["kind"] for actor in error["culprits"])
                for error in errors
            )
            yield name, report(right, f"{name} {victims}, after {earlier}", errors)


def report(right: bool, name: str, errors: list[Any]) -> bool:
    right = right and not any(error["recovery"].get("steps_lost") for error in errors)
    if not right:
        found = [(e["time"], e["summary"], e["culprits"], e["recovery"]) for e in errors]
        print(name, found, file=sys.stderr, flush=True)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dice = random.Random(options.seed)
    caused: Counter[str] = Counter()
    wrong: Counter[str] = Counter()
    while caused.total() < options.count:
        with temporary_product() as product:
            for name, right in Job(product, dice).faults():
                caused[name] += 1
                wrong[name] += not right
        print(f"{caused.total()} faults, {wrong.total()} wrong", file=sys.stderr, flush=True)
    print("| Fault | Caused | Wrong culprit, or a step lost |\n|---|---|---|")
    for name, count in caused.most_common():
        print(f"| {name} | {count} | {wrong[name]} |")
    sys.exit(wrong.total() > 0)


if __name__ == "__main__":
    main()
