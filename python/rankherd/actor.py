"""This module defines the base class of actors, and how slow code shows that it is not hung."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any

from rankherd._runtime.deadlines import current_deadline
from rankherd._runtime.native import core, is_in_job
from rankherd.group import Group

# With this call, which follows the constructor, the driver asks where a worker runs. Errors may
# name a worker's last call, and to the user this one is a part of the construction.
LOCATE = "__init__"


class Actor:
    """Derive from this class, at the top level of a module, and pass your class to Job.spawn().

    The driver can call the public methods. They run one at a time, in the order of their calls, on
    the worker's main thread. An `async` method instead runs on an event loop, beside other calls.
    The four attributes below are set before `__init__` runs.
    """

    rank: int = 0
    gang_size: int = 1
    device: str = "cpu"
    """The worker's device, which is "cpu" or "cuda:N"."""
    inheritance: Any = None
    """What bequeath() returned in this worker before the job recovered, or None."""

    _rankherd_host: Any = None

    @functools.cached_property
    def group(self) -> Group:
        """The collective group of all ranks of the gang. Its first use waits for all of them."""
        return self.join_group("")

    def join_group(self, name: str) -> Group:
        """Joins a group from Job.create_group(), and waits for its other members."""
        if self._rankherd_host is None:
            raise RuntimeError("only an actor from Job.spawn() can join a group")
        group: Group = self._rankherd_host.join(name)
        return group

    def cancelled(self) -> bool:
        """Returns whether the driver has cancelled the running call.

        Ranks learn of it at different times, so they must agree before they skip a collective.
        """
        return self._rankherd_host is not None and bool(self._rankherd_host.cancelled())

    def bequeath(self) -> Any:
        """Override this to return the state that should survive a recovery, such as weights.

        After a fault, the new driver spawns its actors again. In each worker that has survived, the
        new actor finds this value in `inheritance`. The value must not hold a Group.
        """
        return None


def _is_async(method: Any) -> bool:
    """A plain decorator can hide that a method is async."""
    return any(map(inspect.iscoroutinefunction, (method, inspect.unwrap(method))))


def methods_of(actor: type[Actor]) -> dict[str, bool]:
    """Returns the names of the methods that a driver can call, and whether each is async."""
    members = {name: inspect.getattr_static(actor, name) for name in dir(actor) if name[0] != "_"}
    return {
        name: _is_async(getattr(actor, name))
        for name, member in members.items()
        if (callable(member) or isinstance(member, classmethod))
        and member is not vars(Actor).get(name)
    }


def report_progress() -> None:
    """Tells the hang detector that this process, or this call of an async method, has advanced.

    Calls and collectives count as progress. Other work that may take longer than
    `timeouts.progress` must call this after each piece.
    """
    if deadline := current_deadline.get():
        deadline.renew()
    if is_in_job():
        core().report_progress()


@contextlib.contextmanager
def waiting(what: str, seconds: float) -> Iterator[None]:
    """Within this block, `seconds` replaces `timeouts.progress`. Status and errors show `what`.

    It has an effect on the main thread and in async methods.
    """
    with contextlib.ExitStack() as stack:
        if deadline := current_deadline.get():
            stack.enter_context(deadline.replaced(what, seconds))
        elif is_in_job() and threading.current_thread() is threading.main_thread():
            stack.callback(core().Wait(seconds, what).end)
        yield
