"""This module makes a reward read its input files as they were when the job first read them.

A reward's inputs are the job's `files`, and the files that it reads from its own folder while it is
being imported. Any other file, and any file that it writes to, may be a cache or a log, and is read
in its current state. This module needs only the standard library.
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
    """This replacement for `open` redirects a reward's input files to the job's copies.

    It is a callable object because a function would become a bound method if a class stored it.
    """

    def __init__(self, reward: Path) -> None:
        self._folder = original(str(reward)).parent
        self.layout = str(reward).partition(LAYOUT)[0] + LAYOUT if LAYOUT in str(reward) else ""
        self.is_importing = True

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # TypeError is ignored too, because a sandbox in the reward may have disabled functions of
        # `os`.
        with contextlib.suppress(OSError, TypeError):
            file = self._locate(Path(os.path.abspath(file)), mode) or file
        return _real_open(file, mode, *args, **kwargs)

    def notice_writes(self, event: str, arguments: tuple[Any, ...]) -> None:
        """This audit hook stops pinning a file when the reward writes to it.

        The file's copy is replaced by a symlink to the original for the rest of the job.
        """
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
        # Python source is skipped because pinned_imports.py copies it. A path that is already one
        # of the job's copies needs no redirection.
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
    """Redirects `open` to the job's copies. Use it around the import of the file `reward`."""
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
