"""This module lets a call of an async method move its own deadline."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any


class Deadline:
    def __init__(self, call: Any, what: str, seconds: float) -> None:
        self._call = call
        # The tasks of one call may wait at the same time, so the longest of these limits applies.
        self._limits: list[tuple[float, str]] = []
        self._usual = (seconds, what)

    def renew(self) -> None:
        self._call.expect_within(*max(self._limits, default=self._usual))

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
