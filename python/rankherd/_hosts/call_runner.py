"""This module runs many calls of the user's functions at once, and can say where each one is.

Coroutines run on the main thread's event loop, and plain functions on their episode's own thread.
It needs only the standard library.
"""

import asyncio
import ctypes
import inspect
import queue
import signal
import sys
import threading
import traceback
import types
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from rankherd._hosts.channel import describe, summary_of

# Each call runs under a frame whose name is this, followed by the call's id. So a bare stack trace,
# which is all that a crashed process leaves, shows whose call it was.
FRAME_PREFIX = "rankherd_call_"
# On this signal, the process writes the stack traces of its threads.
ALL_STACKS_SIGNAL = signal.SIGWINCH
_LOOP_PATIENCE_SECONDS = 2

Finish = Callable[[Any, Exception | None], Any]
"""Turns a function's result, or the exception that it raised, into the result of the call."""


def _call(function: Callable[[], Any]) -> Any:
    return function()


async def _await(result: Awaitable[Any]) -> Any:
    return await result


def _named(function: Callable[..., Any], call: int) -> Callable[..., Any]:
    return types.FunctionType(function.__code__.replace(co_name=f"{FRAME_PREFIX}{call}"), {})


def _awaiting_frames(awaitable: Any) -> Iterator[tuple[types.FrameType, int]]:
    while (frame := getattr(awaitable, "cr_frame", None)) is not None:
        yield frame, frame.f_lineno
        awaitable = awaitable.cr_await


def _stack_of(thread: int | None) -> str:
    frame = sys._current_frames().get(thread or 0)
    return "".join(traceback.format_stack(frame)) if frame else ""


class Lane:
    """A Lane runs functions in order on one thread, since an environment may be bound to that."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def put(self, work: Callable[[], None]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()
        self._work.put(work)

    def close(self) -> None:
        self._work.put(None)

    def _serve(self) -> None:
        for work in iter(self._work.get, None):
            work()


class CallRunner:
    """`reply` gets each call's id and its outcome, on any thread."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, reply: Callable[[int, dict[str, Any]], None]
    ) -> None:
        self._loop = loop
        self._reply = reply
        # Each running call's thread or task, by the call's id.
        self._places: dict[int, int | asyncio.Task[None]] = {}

    def run(
        self, call: int, function: Callable[[], Any], lane: Lane | None, finish: Finish
    ) -> None:
        """Runs `function` in `lane`, or on the event loop. Any awaitable result is awaited."""

        def work() -> None:
            self._places[call] = threading.get_ident()
            try:
                result = _named(_call, call)(function)
            except BaseException as error:
                return self._end(call, finish, None, error)
            if not inspect.isawaitable(result):
                return self._end(call, finish, result, None)
            self._loop.call_soon_threadsafe(self._start_task, call, result, finish)

        if lane is None:
            self._loop.call_soon_threadsafe(work)
        else:
            lane.put(work)

    def _start_task(self, call: int, result: Awaitable[Any], finish: Finish) -> None:
        async def work() -> None:
            try:
                value = await _named(_await, call)(result)
            except BaseException as error:
                return self._end(call, finish, None, error)
            self._end(call, finish, value, None)

        self._places[call] = self._loop.create_task(work())

    def _end(self, call: int, finish: Finish, value: Any, error: BaseException | None) -> None:
        self._places.pop(call, None)
        try:
            if not isinstance(error, Exception | None):
                raise error
            outcome = {"result": finish(value, error)}
        except BaseException as failure:
            outcome = describe(failure) | {"raised": summary_of(failure)}
        self._reply(call, outcome)

    def interrupt(self, call: int) -> dict[str, Any]:
        """Tries to end a call, and returns its stack trace. Do not call this on the event loop.

        If the call needs the event loop and something blocks that, the stack is the loop's.
        """
        place, main = self._places.get(call), threading.main_thread().ident
        if isinstance(place, int) and place != main:
            stack = _stack_of(place)
            # This ends a loop in Python. A thread that is blocked stays behind until it wakes.
            interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
            interrupt(ctypes.c_ulong(place), ctypes.py_object(SystemExit))
            return {"stack": stack, "blocked": False}
        stacks: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._loop.call_soon_threadsafe(lambda: stacks.put(self._cancel(call)))
        try:
            return {"stack": stacks.get(timeout=_LOOP_PATIENCE_SECONDS), "blocked": False}
        except queue.Empty:
            return {"stack": _stack_of(main), "blocked": True}

    def _cancel(self, call: int) -> str:
        task = self._places.get(call)
        if not isinstance(task, asyncio.Task):
            return ""
        frames = traceback.StackSummary.extract(_awaiting_frames(task.get_coro()))
        task.cancel()
        return "".join(frames.format())
