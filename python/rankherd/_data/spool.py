"""This module keeps a list in a temporary file, so that a long list takes little memory."""

import os
import pickle
import shutil
import tempfile
from array import array
from typing import IO, Any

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

    def size(self) -> int:
        return self._ends[-1]

    def save(self, file: IO[bytes]) -> None:
        pickle.dump((self._ends, self._tail), file)
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)

    def load(self, file: IO[bytes]) -> None:
        """Fills an empty spool from the rest of `file`, which save() has written."""
        self._ends, self._tail = pickle.load(file)
        shutil.copyfileobj(file, self._file)
        self._file.flush()
