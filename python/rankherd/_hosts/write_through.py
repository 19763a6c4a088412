"""This module redirects a reward's writes from the job's copied files to the user's own folders.

The copies are temporary. So just before the reward writes to a path among them, that path becomes a
symlink to the original. This module needs only the standard library.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from rankherd._hosts.pinned import LAYOUT, copy_of, original


def _among_copies(argument: Any) -> Path | None:
    if not isinstance(argument, str | os.PathLike) or LAYOUT not in str(argument):
        return None
    # The parent folder is resolved, because it may already be a symlink to the user's own folder.
    path = Path(argument).parent.resolve() / Path(argument).name
    return path if LAYOUT in str(path) and path.parent.is_dir() else None


def _link(path: Path, target: Path) -> None:
    """Atomically replaces `path` with a symlink to `target`.

    The rename uses bytes paths, which the audit hook ignores, so that the hook does not recurse.
    """
    draft = f"{path}.{os.getpid()}.link"
    os.symlink(target, draft)
    os.replace(os.fsencode(draft), os.fsencode(path))


def _before_writing(path: Path) -> None:
    own = original(str(path))
    if path.is_symlink() or (path.exists() and not own.exists()):
        return
    own.parent.mkdir(parents=True, exist_ok=True)
    _link(path, own)
    # A file that the job writes to no longer counts as an input, so its pinned copy becomes a link
    # too.
    if copy_of(path).exists():
        _link(copy_of(path), own)


def _before_renaming(source: Path, target: Path) -> None:
    if source.is_dir():
        return
    own = original(str(target))
    own.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        os.replace(source.readlink(), own)
    else:
        shutil.copyfile(source, own)
    _link(source, own)
    if copy_of(target).exists():
        _link(copy_of(target), own)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "sqlite3.connect", "os.rename", "os.remove"):
        return
    with contextlib.suppress(OSError):
        if not (path := _among_copies(arguments[0])):
            return
        if event == "os.rename":
            if target := _among_copies(arguments[1]):
                _before_renaming(path, target)
        elif event == "os.remove":
            if path.is_symlink() and path.readlink() == original(str(path)):
                path.readlink().unlink()
        elif event != "open" or (
            arguments[2] & (os.O_WRONLY | os.O_RDWR) and not arguments[2] & os.O_EXCL
        ):
            _before_writing(path)


def write_through(reward: Path) -> None:
    """Redirects writes if the reward runs from copies and this node has its original folder."""
    if LAYOUT in str(reward) and original(str(reward)).parent.is_dir():
        sys.addaudithook(_audit)
