"""This module injects the faults that `--inject` asks of a Python driver or a Python actor."""

import sys
from typing import Any

from rankherd._runtime.native import core

_IN_COLLECTIVES = ("skip_collective", "wrong_shape")
for_next_collective: list[str] = []


class PendingDrills:
    """The driver sends a drill with its first call to the rank from the drill's step on."""

    def __init__(self, drills: list[dict[str, Any]]) -> None:
        self._drills = drills
        self.armed: list[dict[str, Any]] = []

    def begin_step(self, step: int) -> None:
        self.armed += [drill for drill in self._drills if drill["step"] == step]
        self._drills = [drill for drill in self._drills if drill["step"] != step]

    def take(self, role: str, ranks: range) -> tuple[tuple[int, str], ...]:
        due = [drill for drill in self.armed if drill["role"] == role and drill["rank"] in ranks]
        self.armed = [drill for drill in self.armed if drill not in due]
        return tuple((drill["rank"], drill["kind"]) for drill in due)


def inject(drills: tuple[tuple[int, str], ...], rank: int) -> None:
    for kind in (kind for own, kind in drills if own == rank):
        if kind not in (*_IN_COLLECTIVES, "exception", "oom"):
            core().run_drill(kind)
            continue
        print(f"injecting {kind}", file=sys.stderr)
        if kind == "exception":
            raise RuntimeError("this exception was injected")
        if kind == "oom":
            bytearray(1 << 50)
        for_next_collective.append(kind)
