"""This module defines the driver's handles to actors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankherd._runtime.drills import PendingDrills
from rankherd._runtime.values import Message, from_message, shares_memory_with, to_message, to_parts
from rankherd.actor import LOCATE, Actor, methods_of
from rankherd.futures import Future


@dataclass(frozen=True)
class GangOptions:
    """Job.spawn() takes this in place of a name, for a gang that does not fill its reservation."""

    name: str
    reservation: str = ""
    """The entry under `workers` whose slots the gang takes, if that is not `name`."""
    slots: int = 0
    """How many of those slots to take. With 0, it takes all that are left."""
    slotless_size: int = 0
    """A number above 0 gives the gang that many workers, and those take no slots."""
    spread: bool = False
    """Whether slotless workers are dealt out to the job's nodes, or all run on the driver's."""
    max_restarts: int | None = None
    """This overrides recovery.max_restarts for the faults of this gang."""


def _only_result(replies: list[bytearray]) -> Any:
    return from_message(replies[0])


def _all_results(replies: list[bytearray]) -> list[Any]:
    return [from_message(reply) for reply in replies]


class Gang:
    """A Gang has one actor in each of its worker processes. Job.spawn() returns it.

    `gang[2].f()` calls one rank, and its future has that rank's result. `gang.all.f()` and
    `gang[1:3].f()` call several, and their futures have a list in the order of the ranks.
    """

    def __init__(self, native: Any, name: str, actor: type[Actor], drills: PendingDrills) -> None:
        self.name = name
        self._native = native
        self._actor = actor
        self._methods = methods_of(actor)
        self._drills = drills
        ranks = range(native.size)
        self._ranks = [Ranks(self, ranks[rank : rank + 1], is_single=True) for rank in ranks]
        self.all = Ranks(self, ranks)
        """This calls every rank with the same arguments."""
        self.each = Ranks(self, ranks, scatters=True)
        """This calls every rank. Each argument is a list, with one item for each rank."""
        places = _all_results(native.send(LOCATE, 0, [b""] * len(ranks), True).get())
        self._is_local = [shares_memory_with(place) for place in places]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(f"to call actors, choose ranks: gang.all.{name} or gang[0].{name}")

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator["Ranks"]:
        return iter(self._ranks)

    def __getitem__(self, index: int | slice) -> "Ranks":
        if isinstance(index, slice):
            ranks = range(len(self))[index]
            if not ranks or ranks.step != 1:
                raise IndexError("a slice of a gang must have ranks, and they must be consecutive")
            return Ranks(self, ranks)
        if not -len(self._ranks) <= index < len(self._ranks):
            raise IndexError(f"there is no rank {index} in {self.name}, which has {len(self)}")
        return self._ranks[index]

    def _same_for_all(self, ranks: range, arguments: tuple[Any, ...]) -> list[Message]:
        parts = to_parts(arguments)
        if len(ranks) == 1:
            return [to_message(parts, self._is_local[ranks.start])]
        is_local = self._is_local[ranks.start : ranks.stop]
        messages = {local: to_message(parts, local * sum(is_local)) for local in set(is_local)}
        return [messages[local] for local in is_local]

    def _one_for_each(self, ranks: range, arguments: list[tuple[Any, ...]]) -> list[Message]:
        parts = [to_parts(own) for own in arguments]
        return [
            to_message(own, self._is_local[rank]) for rank, own in zip(ranks, parts, strict=True)
        ]


class Ranks:
    """Ranks refers to one or more actors of a gang. Its attributes are their public methods.

    A call returns a Future at once. Its arguments are copied by then, so they may be changed.
    """

    def __init__(
        self, gang: Gang, ranks: range, is_single: bool = False, scatters: bool = False
    ) -> None:
        self._gang = gang
        self._ranks = ranks
        self._is_single = is_single
        self._scatters = scatters

    def __getattr__(self, method: str) -> Callable[..., Future[Any]]:
        if method.startswith("_"):
            raise AttributeError(f"only public methods can be called, and not {method}")
        gang, ranks, scatters = self._gang, self._ranks, self._scatters
        if method not in (known := gang._methods):
            raise AttributeError(
                f"{gang._actor.__name__} has no method '{method}'; it has {', '.join(known)}"
            )
        to_all = not self._is_single and len(ranks) == len(gang)
        convert = _only_result if self._is_single else _all_results

        def call(*args: Any, **kwargs: Any) -> Future[Any]:
            drills = gang._drills.take(gang.name, ranks) if gang._drills.armed else ()
            if scatters:
                own = _scattered(args, kwargs, len(ranks))
                messages = gang._one_for_each(ranks, [(*given, drills) for given in own])
            else:
                messages = gang._same_for_all(ranks, (args, kwargs, drills))
            return Future(gang._native.send(method, ranks.start, messages, to_all), convert)

        vars(self)[method] = call
        return call

    def __reduce__(self) -> Any:
        raise TypeError("only the driver calls actors; actors talk to each other through a Group")


def _scattered(
    args: tuple[Any, ...], kwargs: dict[str, Any], size: int
) -> list[tuple[list[Any], dict[str, Any]]]:
    for name, items in [*enumerate(args, 1), *kwargs.items()]:
        if not hasattr(items, "__len__") or len(items) != size:
            raise ValueError(f"argument {name} must have one item for each of the {size} ranks")
    return [
        ([items[rank] for items in args], {name: items[rank] for name, items in kwargs.items()})
        for rank in range(size)
    ]
