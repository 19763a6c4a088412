"""This module defines Group, through which actors run collectives on arrays and tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from rankherd._runtime import drills
from rankherd._runtime.native import collectives

Array = TypeVar("Array")
Reduction = Literal["sum", "max", "min"]


def group_of_gang(gang: str) -> str:
    return f"{gang}.all"


def _memory_of(array: Any, is_written: bool) -> Any:
    if hasattr(array, "is_contiguous"):
        is_usable = array.is_contiguous()
        array = array.detach() if is_usable or is_written else array.detach().contiguous()
    elif hasattr(array, "flags") and hasattr(array, "__len__"):
        is_usable = array.flags.c_contiguous and array.flags.writeable
        array = array if is_usable or is_written else array.copy()
    else:
        raise TypeError(f"a collective takes NumPy arrays and tensors, not {type(array).__name__}")
    if is_written and not is_usable:
        raise ValueError("the array that a collective writes must be contiguous and writable")
    return array


def _doubled(array: Any) -> Any:
    return array.reshape(-1).repeat(2)


def _reduction(name: Reduction) -> Any:
    if name not in ("sum", "max", "min"):
        raise ValueError(f"a reduction is 'sum', 'max' or 'min', not {name!r}")
    return collectives().Reduction[name]


class Group:
    """A Group runs collectives through NCCL on GPUs, and through UCC on the CPU.

    All members must call the same collectives in the same order, with the same types, sizes and
    labels. That is checked, and a mistake fails the job as COLLECTIVE_MISMATCH with the rank that
    differs. Each method blocks, writes into its first argument as torch.distributed does, and
    returns that. Do not catch its errors, because the group is unusable after one. Async methods
    and other threads cannot use a group.
    """

    def __init__(self, native: Any) -> None:
        self._native = native
        self.rank: int = native.rank()
        self.size: int = native.size()

    def all_reduce(self, data: Array, reduction: Reduction = "sum", label: str = "") -> Array:
        """Reduces float32, float64, bfloat16, int32 or int64 in place."""
        return self._run(self._native.all_reduce, data, None, _reduction(reduction), label)

    def reduce_scatter(
        self, output: Array, input: Any, reduction: Reduction = "sum", label: str = ""
    ) -> Array:
        """Reduces the members' inputs, and writes this rank's even share of the result."""
        return self._run(self._native.reduce_scatter, output, input, _reduction(reduction), label)

    def all_gather(self, output: Array, input: Any, label: str = "") -> Array:
        """Writes the members' inputs, one after the other in the order of their ranks."""
        return self._run(self._native.all_gather, output, input, label)

    def all_to_all(
        self,
        output: Array,
        receive_counts: Sequence[int],
        input: Any,
        send_counts: Sequence[int],
        label: str = "",
    ) -> Array:
        """Exchanges a part with each rank. The counts give each part's number of elements."""
        return self._run(self._native.all_to_all, output, input, receive_counts, send_counts, label)

    def broadcast(self, data: Array, root: int = 0, label: str = "") -> Array:
        return self._run(self._native.broadcast, data, None, root, label)

    def shift(self, output: Array, input: Any, distance: int = 1, label: str = "") -> Array:
        """Sends `input` to the rank `distance` places ahead in the ring. All members call it."""
        return self._run(self._native.shift, output, input, distance, label)

    def send(self, data: Any, to: int, label: str = "") -> None:
        self._native.send(_memory_of(data, is_written=False), to, label)

    def receive(self, data: Array, source: int, label: str = "") -> Array:
        self._native.receive(_memory_of(data, is_written=True), source, label)
        return data

    def barrier(self, label: str = "") -> None:
        self._native.barrier(label)

    def _run(self, collective: Callable[..., None], output: Array, input: Any, *rest: Any) -> Array:
        arrays = [_memory_of(output, is_written=True)]
        if input is not None:
            arrays.append(_memory_of(input, is_written=False))
        if drills.for_next_collective:
            if drills.for_next_collective.pop() == "skip_collective":
                return output
            arrays = [_doubled(array) for array in arrays]
        collective(*arrays, *rest)
        return output
