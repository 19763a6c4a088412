"""This module lets a call of an async method move its own deadline."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any


class Deadline:
    def __init__(self, call: Any, what: str, seconds: float) -> None:
        self._call = call
        # The tasks of one call may wait at the same time, so the longest of these limits applies.
        self._limits: list[tuple[float, str]] = []
        self._usual = (seconds, what)
        self._end = 0.0

    def renew(self) -> None:
        seconds, what = max(self._limits, default=self._usual)
        self._end = time.monotonic() + seconds
        self._call.expect_within(seconds, what)

    def is_in_declared_wait(self) -> bool:
        return bool(self._limits) and time.monotonic() < self._end

    @contextlib.contextmanager
    def replaced(self, what: str, seconds: float) -> Iterator[None]:
        self._limits.append((seconds, what))
        self.renew()
        try:
            yield
        finally:
            self._limits.remove((seconds, what))
            self.renew()


current_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)
