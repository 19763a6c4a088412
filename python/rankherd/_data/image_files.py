"""This module keeps the image files that a job's data refers to as they were at the job's start."""

import contextlib
import hashlib
import os
from array import array
from bisect import bisect_left
from pathlib import Path

from rankherd._hosts.channel import InputError
from rankherd._hosts.pinned import copy_of, keep, pin, pinned

# At most this many bytes of images are copied, because more would delay the job's start. The
# remaining images are only checked for changes.
_MAX_COPIED_BYTES = 1 << 30


def _stamp(path: Path, status: os.stat_result) -> int:
    text = os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


class ImageFiles:
    """ImageFiles copies a data split's image files, and detects changes to those it does not copy.

    Until seal() is called, locate() records each file's size and modification time. After that, or
    if an earlier driver of the job has sealed the record, locate() checks files against the record.
    """

    def __init__(self, split: str) -> None:
        self._record = copy_of(Path(f"/.stamps/{split}"))
        self._sealed = self._record.exists()
        self._stamps = array("Q", self._record.read_bytes() if self._sealed else b"")
        self._room = _MAX_COPIED_BYTES

    def seal(self) -> None:
        if not self._sealed:
            self._stamps = array("Q", sorted(self._stamps))
            keep(self._record, self._stamps.tobytes())
        self._sealed = True

    def locate(self, path: Path) -> Path:
        """Returns the path from which to read the image. Raises InputError if it has changed."""
        if pinned(path) != path or not os.path.isfile(path):
            return pinned(path)
        status = path.stat()
        stamp = _stamp(path, status)
        if self._sealed:
            place = bisect_left(self._stamps, stamp)
            if stamp not in self._stamps[place : place + 1]:
                raise InputError(
                    f"{path} has changed since the job started; --resume goes on with it as it is"
                )
            return path
        self._stamps.append(stamp)
        if status.st_size <= self._room:
            self._room -= status.st_size
            with contextlib.suppress(OSError):
                pin(path)
        return pinned(path)
