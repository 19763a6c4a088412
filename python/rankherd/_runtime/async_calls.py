"""AsyncCalls runs an actor's async methods, on an event loop in a thread of its own."""

import asyncio
import contextlib
import contextvars
import itertools
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

from rankherd._hosts.channel import is_own_file
from rankherd._runtime.deadlines import Deadline, current_deadline
from rankherd._runtime.native import core
from rankherd._runtime.values import Message, to_message, to_parts


def _awaiting_frames(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _stack_of(frames: list[FrameType]) -> str:
    return "".join(
        f'File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}\n'
        for frame in frames
        if not is_own_file(frame.f_code.co_filename)
    )


class _Executor(ThreadPoolExecutor):
    """Work that a call hands to a thread can still move that call's deadline."""

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super().submit(contextvars.copy_context().run, function, *args, **kwargs)


class AsyncCalls:
    """The worker's main thread calls these methods."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_Executor())
        self._numbers = itertools.count()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._cancelled: set[int] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def begin(self, work: Callable[[], Awaitable[Message]], call: Any, deadline: Deadline) -> int:
        number = next(self._numbers)

        async def run() -> None:
            current_deadline.set(deadline)
            try:
                call.reply(await work())
            except BaseException as error:
                if number not in self._cancelled:
                    traceback.print_exc()
                    call.fail(error)

        def end(_: object) -> None:
            del self._tasks[number]
            self._cancelled.discard(number)
            # A cancelled call still needs a reply. Any other has had one, and ignores this.
            call.reply(to_message(to_parts(None), 0))

        def start() -> None:
            self._tasks[number] = self._loop.create_task(run())
            self._tasks[number].add_done_callback(end)

        self._loop.call_soon_threadsafe(start)
        return number

    def cancel(self, number: int) -> None:
        self._loop.call_soon_threadsafe(self._cancel, number)

    def _cancel(self, number: int) -> None:
        if number in self._tasks:
            self._cancelled.add(number)
            self._tasks[number].cancel()

    def stack(self, number: int) -> str:
        """Returns the code that blocks the event loop, or if none does, where the call waits."""
        if asyncio.current_task(self._loop) is not None:
            innermost = sys._current_frames()[self._thread.ident or 0]
            return _stack_of([frame for frame, _ in traceback.walk_stack(innermost)])
        task = self._tasks.get(number)
        return _stack_of([*_awaiting_frames(task and task.get_coro())][::-1])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Holds the event loop, so that no two pieces of the actor's code run at the same time."""
        entered, left = threading.Event(), threading.Event()

        def hold() -> None:
            entered.set()
            left.wait()

        # The second hop lets the calls that came earlier begin first.
        self._loop.call_soon_threadsafe(self._loop.call_soon, hold)
        while not entered.wait(0.1):
            task = asyncio.current_task(self._loop)
            deadline = task and task.get_context().get(current_deadline)
            if deadline and deadline.is_in_declared_wait():
                core().report_progress()
        # With this, a plain method can create tasks, which start when it has returned.
        asyncio._set_running_loop(self._loop)
        try:
            yield
        finally:
            asyncio._set_running_loop(None)
            left.set()

    def close(self) -> None:
        """Cancels all tasks, and waits until they have ended."""

        async def cancel_all() -> None:
            self._cancelled.update(self._tasks)
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
