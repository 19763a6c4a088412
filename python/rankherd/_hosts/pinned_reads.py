"""Has a reward read its input files as the job first saw them. Needs only the standard library.

Its inputs are the job's `files`, and what it reads in its own folder while it is being imported.
Any other file, and one that it writes to, may be a cache or a log, and is read as it is.
"""

import builtins
import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankherd._hosts.pinned import LAYOUT, copy_of, is_in_job, keep, original

_MAX_BYTES = 16 << 20
_MAY_BE_SECRET = re.compile(r"(^|/)\.|key|token|secret|credential|passw", re.IGNORECASE)
_real_open = io.open


class _PinnedOpen:
    """Stands for `open`. Unlike a function, it does not become a method where a class holds it."""

    def __init__(self, reward: Path) -> None:
        self._folder = original(str(reward)).parent
        self.layout = str(reward).partition(LAYOUT)[0] + LAYOUT if LAYOUT in str(reward) else ""
        self.is_importing = True

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # A sandbox in the reward may have taken functions of `os` away.
        with contextlib.suppress(OSError, TypeError):
            file = self._locate(Path(os.path.abspath(file)), mode) or file
        return _real_open(file, mode, *args, **kwargs)

    def notice_writes(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A link in place of the copy makes the file an ordinary one for the rest of the job."""
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not writes and event != "os.rename":
            return
        with contextlib.suppress(OSError, TypeError):
            own = original(os.path.abspath(os.fsdecode(arguments[0 if writes else 1])))
            copy = self._copy_of(own)
            if copy and copy.is_file() and not copy.is_symlink():
                copy.unlink()
                copy.symlink_to(own)

    def _copy_of(self, own: Path) -> Path | None:
        if not own.is_relative_to(self._folder):
            return None
        is_secret = _MAY_BE_SECRET.search(str(own.relative_to(self._folder)))
        return None if is_secret else copy_of(Path(f"/.read{own}"))

    def _locate(self, path: Path, mode: str) -> Path | None:
        own = original(str(path))
        # Code is kept as it is imported, and the job's own copies need no others.
        if path.suffix in (".py", ".pyc") or (own != path and LAYOUT not in str(path)):
            return None
        listed = Path(f"{self.layout}{own}")
        if self.layout and LAYOUT in str(listed.resolve()) and listed.is_file():
            return listed
        copy = self._copy_of(own) if self.is_importing and not set(mode) & set("wax+") else None
        if copy and not copy.exists() and own.is_file() and own.stat().st_size <= _MAX_BYTES:
            with _real_open(own, "rb") as file:
                keep(copy, file.read())
        return copy if copy and copy.exists() else None


@contextlib.contextmanager
def pinned_reads(reward: Path) -> Iterator[None]:
    """Surrounds the import of that file."""
    if not is_in_job():
        yield
        return
    pinned_open = _PinnedOpen(reward)
    sys.addaudithook(pinned_open.notice_writes)
    builtins.open = io.open = pinned_open
    yield
    pinned_open.is_importing = False
    if not pinned_open.layout and builtins.open is pinned_open:
        builtins.open = io.open = _real_open
