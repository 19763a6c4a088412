"""This module keeps a list in a temporary file, so that a long list takes little memory."""

import os
import pickle
import tempfile
from array import array
from typing import Any

from rankherd._hosts.channel import InputError


class Spool:
    """A Spool is an append-only list on disk. It writes and reads `block` items at a time."""

    def __init__(self, block: int) -> None:
        self._block = block
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        self._tail: list[Any] = []

    def __len__(self) -> int:
        return (len(self._ends) - 1) * self._block + len(self._tail)

    def __getitem__(self, index: int) -> Any:
        block, place = divmod(index, self._block)
        if block == len(self._ends) - 1:
            return self._tail[place]
        start, end = self._ends[block : block + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))[place]

    def append(self, item: Any) -> None:
        self._tail.append(item)
        if len(self._tail) < self._block:
            return
        try:
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(self._tail)))
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep the data's rows in {tempfile.gettempdir()}: {error.strerror}; "
                "set env.TMPDIR to a folder with room"
            ) from error
        except RecursionError as error:
            raise InputError("a row of the data is nested too deep") from error
        self._tail = []
