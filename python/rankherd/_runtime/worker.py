"""Host runs the Python actor of a worker process. bindings/worker.cc calls its methods."""

import contextlib
import pickle
import sys
import traceback
from typing import TYPE_CHECKING, Any

from rankherd._runtime import drills
from rankherd._runtime.deadlines import Deadline
from rankherd._runtime.native import collectives, core
from rankherd._runtime.values import (
    Message,
    from_message,
    own_place,
    shares_memory_with,
    to_message,
    to_parts,
)
from rankherd.actor import LOCATE, Actor, methods_of
from rankherd.group import Group, group_of_gang

if TYPE_CHECKING:
    from rankherd._runtime.async_calls import AsyncCalls


class Host:
    _actor: Actor
    _async_calls: "AsyncCalls"

    def __init__(self) -> None:
        self._has_code = False
        self._bequest: Any = None
        self._lost_bequest: Exception | None = None
        self._groups: dict[str, Any] = {}

    def create(self, context: Any, config: bytearray) -> dict[str, float | None]:
        """Returns the actor's methods, each with the seconds that a call has if it is async."""
        if self._lost_bequest:
            raise RuntimeError(
                "bequeath() has failed, so the state is lost"
            ) from self._lost_bequest
        # The class can be unpickled only after the driver's file has been imported.
        code, self._name, driver, self._seconds, pickled = from_message(config)
        self._context = context
        self._readers = int(shares_memory_with(driver))
        if not self._has_code:
            code.load()
            self._has_code = True
        # A worker sees all GPUs of its node, so `.cuda()` would otherwise take the first.
        torch = sys.modules.get("torch")
        if torch and context.device != "cpu" and torch.cuda.is_available():
            torch.cuda.set_device(context.device)
        actor, args, kwargs = pickle.loads(pickled[0], buffers=pickled[1:])
        methods = methods_of(actor)
        self._has_loop = any(methods.values())
        if self._has_loop:
            # asyncio is imported late, because it loads slowly and most actors do not need it.
            from rankherd._runtime.async_calls import AsyncCalls

            self._async_calls = AsyncCalls()
        self._actor = actor.__new__(actor)
        vars(self._actor).update(
            rank=context.rank,
            gang_size=context.gang_size,
            device=context.device,
            inheritance=self._bequest,
            _rankherd_host=self,
        )
        try:
            with self._turn():
                actor.__init__(self._actor, *args, **kwargs)
        except BaseException:
            self._release()
            raise
        self._bequest = None
        limits = {name: self._seconds if is_async else None for name, is_async in methods.items()}
        return {**limits, LOCATE: None}

    def call(self, method: str, message: bytearray) -> Message:
        if method == LOCATE:
            return to_message(to_parts(own_place()), 0)
        try:
            args, kwargs = self._arguments_in(message)
            if not self._has_loop:
                return self._reply(getattr(self._actor, method)(*args, **kwargs))
            with self._turn():
                return self._reply(getattr(self._actor, method)(*args, **kwargs))
        except Exception:
            # The log keeps the exception even if the driver never asks for the call's result.
            traceback.print_exc()
            raise

    def begin(self, method: str, message: bytearray, call: Any) -> int:
        args, kwargs = self._arguments_in(message)

        async def work() -> Message:
            return self._reply(await getattr(self._actor, method)(*args, **kwargs))

        deadline = Deadline(call, f"serving a call of {method}", self._seconds)
        return self._async_calls.begin(work, call, deadline)

    def cancel(self, number: int) -> None:
        self._async_calls.cancel(number)

    def stack(self, number: int) -> bytes:
        return self._async_calls.stack(number).encode(errors="replace")

    def cancelled(self) -> bool:
        return bool(self._context.cancelled())

    def join(self, name: str) -> Group:
        name = name or group_of_gang(self._name)
        if name not in self._groups:
            wait = core().Wait(f"joining the group {name}")
            try:
                self._groups[name] = collectives().Group(self._context, name)
            finally:
                wait.end()
        return Group(self._groups[name])

    def reset(self) -> None:
        try:
            with self._turn():
                self._bequest = self._actor.bequeath()
        except Exception as error:
            # No driver is listening now, so the next one is told when it spawns the actor again.
            self._lost_bequest = error
        finally:
            self._release()
            core().close_segments()

    def _release(self) -> None:
        if self._has_loop:
            self._async_calls.close()
        while self._groups:
            self._groups.popitem()[1].close()
        drills.for_next_collective.clear()
        del self._actor

    def _turn(self) -> contextlib.AbstractContextManager[None]:
        return self._async_calls.paused() if self._has_loop else contextlib.nullcontext()

    def _arguments_in(self, message: bytearray) -> tuple[Any, Any]:
        args, kwargs, due = from_message(message)
        if due:
            drills.inject(due, self._context.rank)
        return args, kwargs

    def _reply(self, result: object) -> Message:
        return to_message(to_parts(result), self._readers)
