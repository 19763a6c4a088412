"""This module finds and makes the copies that keep a job's files as they were at its start.

training/data/pinned_files.h describes these copies. This module needs only the standard library.
"""

import os
import tempfile
from pathlib import Path

# Each file's copy is at the file's own absolute path under this folder. Outside a job, this string
# is empty.
_COPIES = os.environ.get("RANKHERD_COPIES", "")
# When a reward runs from a temporary tree of copied files, the root of that tree has this name.
# Each file is at its original absolute path under that root.
LAYOUT = "/.job-files/"


def is_in_job() -> bool:
    return bool(_COPIES)


def original(path: str) -> Path:
    """Returns the path of the user's original file, given the path of a copy of it."""
    _, found, inside = path.partition(LAYOUT)
    return Path("/", inside) if found else Path(path.removeprefix(_COPIES))


def copy_of(path: Path) -> Path:
    return Path(f"{_COPIES}{original(os.path.abspath(path))}")


def pinned(path: Path) -> Path:
    """Returns the job's copy of the file, or the file itself if it has none."""
    return copy_of(path) if _COPIES and os.path.isfile(copy_of(path)) else path


def keep(copy: Path, contents: bytes) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=copy.parent, delete=False) as draft:
        draft.write(contents)
    os.replace(draft.name, copy)


def pin(path: Path) -> None:
    """Copies the file into the job's copies, unless some process of the job has already done so."""
    if not copy_of(path).exists():
        keep(copy_of(path), path.read_bytes())
