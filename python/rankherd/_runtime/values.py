"""This module turns arguments and results into messages, and back.

A small value's message is its pickle. A large value is split into parts: its pickle, and the memory
of each large array in it. The parts are copied once into shared memory if the readers are on this
node, and otherwise they follow the message's header. The reader's arrays use them in place.
"""

import copyreg
import io
import os
import pickle
import struct
import sys
from typing import Any

from rankherd._runtime.native import core

_LARGE_BYTES = 256 << 10
_ALIGNMENT = 64
# A message in parts starts with one of these bytes, which no pickle does. Then come the ticket of
# its shared memory or the length of its header, and then a pickle of the sizes of the parts.
_INLINE, _SHARED = 0, 1
_START_OF_INLINE = struct.Struct("<xI")

Message = bytes | list[bytes | memoryview]
Place = tuple[str, int]


def own_place() -> Place:
    return core().node(), os.getpid()


def shares_memory_with(place: Place) -> bool:
    node, pid = place
    return node == core().node() and os.access(f"/proc/{pid}/fd", os.R_OK)


def _rebuild_tensor(memory: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _reduce_tensor(tensor: Any) -> Any:
    """Exposes a large tensor's memory as NumPy does. PyTorch would copy it into the pickle."""
    torch = sys.modules["torch"]
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not vars(tensor)
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    if not is_plain or is_special or tensor.nbytes < _LARGE_BYTES:
        return tensor.__reduce_ex__(5)
    memory = tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy()
    return _rebuild_tensor, (pickle.PickleBuffer(memory), tensor.dtype, tuple(tensor.shape))


def to_parts(value: object) -> list[Any]:
    parts: list[Any] = [b""]

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if (memory := buffer.raw()).nbytes < _LARGE_BYTES:
            return True
        parts.append(memory)
        return False

    if tensor_type := getattr(sys.modules.get("torch"), "Tensor", None):
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5, buffer_callback=stays_in_pickle)
        pickler.dispatch_table = {**copyreg.dispatch_table, tensor_type: _reduce_tensor}
        pickler.dump(value)
        parts[0] = file.getvalue()
    else:
        parts[0] = pickle.dumps(value, 5, buffer_callback=stays_in_pickle)
    return parts


def to_message(parts: list[Any], local_readers: int) -> Message:
    """Joins the parts into a message.

    `local_readers` is the exact number of processes on this node that will get the message. With 0,
    the message uses no shared memory, and can go to any node.
    """
    first: bytes = parts[0]
    if len(parts) == 1 and len(first) < _LARGE_BYTES:
        return first
    padded = [piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT))]
    sizes = pickle.dumps([len(part) for part in parts])
    if local_readers and (ticket := core().share(padded, local_readers)):
        return [bytes([_SHARED]), ticket, sizes]
    sizes += bytes(-(_START_OF_INLINE.size + len(sizes)) % _ALIGNMENT)
    return [_START_OF_INLINE.pack(_START_OF_INLINE.size + len(sizes)), sizes, *padded]


def from_message(message: bytearray) -> Any:
    if message[0] == _SHARED:
        sizes = pickle.loads(message[1 + core().TICKET_BYTES :])
        rest = core().map_shared(message)
    elif message[0] == _INLINE:
        (header,) = _START_OF_INLINE.unpack_from(message)
        sizes = pickle.loads(message[_START_OF_INLINE.size : header])
        rest = memoryview(message)[header:]
    else:
        return pickle.loads(message)
    parts = []
    for size in sizes:
        parts.append(rest[:size])
        rest = rest[size + -size % _ALIGNMENT :]
    return pickle.loads(parts[0], buffers=parts[1:])
