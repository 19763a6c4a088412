"""This module defines Future, which holds the result of a call that may still be running."""

import functools
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, Generic, NoReturn, TypeVar

from rankherd._runtime.native import core
from rankherd.errors import Timeout

T = TypeVar("T")
# Each result is converted only once, even if several threads ask for it.
_CONVERTING = threading.RLock()


def _raise(error: Exception, _: object) -> NoReturn:
    raise error


class Future(Generic[T]):
    """A Future is the result of a call to one or more ranks.

    Dropping it does not cancel the call, and the job does not end before the call has.
    """

    __slots__ = ("_convert", "_native", "_value")
    _value: T

    def __init__(self, native: Any, convert: Callable[[Any], T]) -> None:
        self._native = native
        self._convert = convert

    def get(self, timeout: float | None = None) -> T:
        """Waits for the result. If a rank fails, this raises its error at once.

        After `timeout` seconds it raises Timeout, and the call goes on.
        """
        native = self._native
        if native is None:
            return self._value
        if timeout is not None and not native.wait(timeout):
            raise Timeout(f"the call has not finished within {timeout} s")
        replies = native.get()
        with _CONVERTING:
            if self._native is not None:
                try:
                    self._value = self._convert(replies)
                except Exception as error:
                    # The replies can be converted only once.
                    self._convert = functools.partial(_raise, error)
                    raise
                self._native = None
        return self._value

    def done(self) -> bool:
        """Returns whether get() would return or raise without waiting."""
        return (native := self._native) is None or bool(native.wait(0))

    def cancel(self) -> None:
        """Makes get() raise Cancelled, unless the future is done.

        A call to one rank is dropped if it has not begun. A call to several ranks always runs, so
        that their collectives match. A running method can check `self.cancelled()`, and an async
        method is cancelled at its next `await`.
        """
        if (native := self._native) is not None:
            native.cancel()

    def with_deadline(self, seconds: float) -> "Future[T]":
        """Cancels the call after this time, so that get() raises Timeout. Returns this future."""
        if (native := self._native) is not None:
            native.expire_in(seconds)
        return self

    def __iter__(self) -> NoReturn:
        raise TypeError("this is one Future, and not a list; its get() returns the result")

    def __reduce__(self) -> Any:
        raise TypeError("a Future cannot be sent to an actor; send the result of its get()")


def _unread(futures: Iterable[Future[Any]]) -> list[Any]:
    return [native for future in futures if (native := future._native) is not None]


def get(futures: Iterable[Future[T]], timeout: float | None = None) -> list[T]:
    """Returns the results of all futures, or raises the error of the first one that fails."""
    futures = list(futures)
    if not core().await_all(_unread(futures), timeout):
        raise Timeout(f"the calls have not finished within {timeout} s")
    return [future.get() for future in futures]


def wait(
    futures: Iterable[Future[T]], count: int = 1, timeout: float | None = None
) -> tuple[list[Future[T]], list[Future[T]]]:
    """Waits until `count` futures are done, or for `timeout` seconds.

    Returns at most `count` futures that are done, and the others.
    """
    pending = list(futures)
    done: list[Future[T]] = []
    start = monotonic()
    while True:
        rest: list[Future[T]] = []
        for future in pending:
            (done if len(done) < count and future.done() else rest).append(future)
        pending = rest
        left = None if timeout is None else start + timeout - monotonic()
        if len(done) >= count or not pending or (left is not None and left <= 0):
            return done, pending
        if len(natives := _unread(pending)) == len(pending):
            core().await_any(natives, left)
