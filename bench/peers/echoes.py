"""What the two Python sides of bench/calls.py share."""

import time
from collections.abc import Callable
from typing import Any

# bench/echo.cc has the same two.
FAN_OUT = 16
IN_FLIGHT = 1000
ARRAY_BYTES = 100_000_000


class Echo:
    def echo(self, number: int) -> int:
        return number

    def total(self, array: Any) -> int:
        return int(array.sum())


def times_a_second(work: Callable[[], object]) -> float:
    """Over two seconds, after half a second of warming up."""
    for seconds in (0.5, 2):
        start, times = time.perf_counter(), 0
        while time.perf_counter() < start + seconds:
            work()
            times += 1
    return times / (time.perf_counter() - start)
