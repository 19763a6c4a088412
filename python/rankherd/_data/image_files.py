"""Keeps the images that a job's data names by path as they were when the job started."""

import contextlib
import hashlib
import os
from array import array
from bisect import bisect_left
from pathlib import Path

from rankherd._hosts.channel import InputError
from rankherd._hosts.pinned import copy_of, keep, pin, pinned

# Copying more would hold up the job's start, so the others are only watched for changes.
_MAX_COPIED_BYTES = 1 << 30


def _stamp(path: Path, status: os.stat_result) -> int:
    text = os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


class ImageFiles:
    """Takes in each file that it is asked for, until this or an earlier driver's is sealed."""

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
        """Returns where to read the image."""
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
