"""The copies that keep a job's files as they were; training/pinned_files.h describes them.

Needs only the standard library.
"""

import contextlib
import importlib.machinery as machinery
import os
import sys
import tempfile
from pathlib import Path
from types import CodeType

# A file's copy is at the file's own absolute path under this folder. It is empty outside a job.
_COPIES = os.environ.pop("RANKHERD_COPIES", "")
_INSTALLED = (sys.prefix, sys.base_prefix, str(Path(__file__).resolve().parents[1]))


def is_in_job() -> bool:
    return bool(_COPIES)


def copy_of(path: Path) -> Path:
    return Path(_COPIES + os.path.abspath(path))


def pinned(path: Path) -> Path:
    """Returns the job's copy of the file, or the file itself if it has none."""
    return copy_of(path) if _COPIES and os.path.isfile(copy_of(path)) else path


def original(path: str) -> Path:
    return Path(path.removeprefix(_COPIES))


def _is_users(path: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(path.parts):
        return False
    return not any(path.resolve().is_relative_to(folder) for folder in _INSTALLED)


def keep(copy: Path, contents: bytes) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=copy.parent, delete=False) as draft:
        draft.write(contents)
    os.replace(draft.name, copy)


def pin(path: Path) -> None:
    """Copies the file, unless this or another process has done so."""
    if not copy_of(path).exists():
        keep(copy_of(path), path.read_bytes())


class PinnedLoader(machinery.SourceFileLoader):
    """Gives a module of the user's its own path, and the source that the job first saw there."""

    def get_code(self, fullname: str) -> CodeType | None:
        path = Path(self.path)
        if _COPIES and not self.path.startswith(_COPIES) and _is_users(path):
            # A disk that is full is told of by the job's own writes.
            with contextlib.suppress(OSError):
                pin(path)
        source = pinned(path)
        if source == path:
            return super().get_code(fullname)
        return self.source_to_code(source.read_bytes(), self.path)


def pin_imports() -> None:
    sys.path_hooks.insert(
        0,
        machinery.FileFinder.path_hook(
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (PinnedLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        ),
    )
    sys.path_importer_cache.clear()
