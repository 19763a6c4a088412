"""The copies that keep a job's files as they were; training/data/pinned_files.h describes them.

Needs only the standard library.
"""

import os
import tempfile
from pathlib import Path

# A file's copy is at the file's own absolute path under this folder. It is empty outside a job.
_COPIES = os.environ.get("RANKHERD_COPIES", "")
# Where a reward runs among copies, each of those is at its own absolute path under a folder of this
# name.
LAYOUT = "/.job-files/"


def is_in_job() -> bool:
    return bool(_COPIES)


def original(path: str) -> Path:
    """Returns the user's file that a copy stands for."""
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
    """Copies the file, unless this or another process has done so."""
    if not copy_of(path).exists():
        keep(copy_of(path), path.read_bytes())
