"""This module imports the user's modules as they were when the job first imported them.

It needs only the standard library.
"""

import contextlib
import importlib.machinery as machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import CodeType, ModuleType

from rankherd._hosts.pinned import copy_of, is_in_job, pin, pinned

_INSTALLED = (sys.prefix, sys.base_prefix, str(Path(__file__).resolve().parents[2]))


def _is_users(path: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(path.parts):
        return False
    return not any(path.resolve().is_relative_to(folder) for folder in _INSTALLED)


class PinnedLoader(machinery.SourceFileLoader):
    """This loader runs the job's copy of a user's module, and keeps the original as `__file__`."""

    def get_code(self, fullname: str) -> CodeType | None:
        path = Path(self.path)
        if is_in_job():
            # A failure to copy is ignored. If the disk is full, the job's other writes report that.
            with contextlib.suppress(OSError):
                pin(path)
        return self.source_to_code(pinned(path).read_bytes(), self.path)


class _PinnedFinder(machinery.FileFinder):
    """This finder also finds a module that was moved or deleted after the job first imported it."""

    def __init__(self, path: str) -> None:
        folder = Path(path)
        if not _is_users(folder) or not (os.path.isdir(folder) or os.path.isdir(copy_of(folder))):
            raise ImportError("it is no folder of the user's", path=path)
        super().__init__(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (PinnedLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        stem = Path(self.path, fullname.rpartition(".")[2])
        for file in (stem / "__init__.py", Path(f"{stem}.py")):
            if pinned(file) != file:
                loader = PinnedLoader(fullname, str(file))
                return importlib.util.spec_from_file_location(fullname, file, loader=loader)
        spec = super().find_spec(fullname, target)
        if spec is None and os.path.isdir(copy_of(stem)):
            spec = machinery.ModuleSpec(fullname, None)
            spec.submodule_search_locations = [str(stem)]
        return spec


def pin_imports() -> None:
    if is_in_job():
        sys.path_hooks.insert(0, _PinnedFinder)
        sys.path_importer_cache.clear()
