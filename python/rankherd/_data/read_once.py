"""This module spares a restarted driver from reading and checking the job's data again.

The first driver stores what it has read beside the job's copies of its files, where it lasts until
the job ends. That is only worth the disk space if reading was slow.
"""

import contextlib
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Protocol

from rankherd._data.spool import Spool
from rankherd._hosts.pinned import copy_of, is_in_job

_WORTH_KEEPING_SECONDS = 0.25
_MAX_KEPT_BYTES = 4 << 30


class Split(Protocol):
    RESULTS: ClassVar[tuple[str, ...]]
    """The names of the attributes that reading sets, apart from `rows`."""
    rows: Spool


def read_once(name: str, split: Split, read: Callable[[], None]) -> None:
    """Calls `read`, unless an earlier driver of the job has kept what that gave."""
    kept = copy_of(Path(f"/.read/{name}"))
    if is_in_job() and kept.exists():
        with kept.open("rb") as file:
            vars(split).update(pickle.load(file))
            split.rows.load(file)
        return
    start = time.monotonic()
    read()
    is_slow = time.monotonic() - start >= _WORTH_KEEPING_SECONDS
    if is_in_job() and is_slow and split.rows.size() <= _MAX_KEPT_BYTES:
        with contextlib.suppress(OSError):
            _keep(split, kept)


def _keep(split: Split, kept: Path) -> None:
    kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=kept.parent) as draft:
        pickle.dump({name: getattr(split, name) for name in split.RESULTS}, draft)
        split.rows.save(draft)
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, kept)
