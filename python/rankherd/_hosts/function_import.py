"""This module imports a user's function, such as a reward. It needs only the standard library."""

import ast
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rankherd._hosts.channel import InputError
from rankherd._hosts.pinned import pinned
from rankherd._hosts.pinned_imports import PinnedLoader, pin_imports
from rankherd._hosts.pinned_reads import pinned_reads
from rankherd._hosts.write_through import write_through

_OUR_FOLDER = Path(__file__).resolve().parents[2]
# This is the name of a synthetic package whose modules are the files in the function's folder.
_PACKAGE = "reward_folder"


def _has_relative_import(path: Path) -> bool:
    nodes = ast.walk(ast.parse(pinned(path).read_bytes(), path))
    return any(isinstance(node, ast.ImportFrom) and node.level for node in nodes)


def _would_hide_a_module(path: Path) -> bool:
    if "." in path.stem or path.stem in sys.modules:
        return True
    found = importlib.util.find_spec(path.stem)
    return found is not None and Path(found.origin or "").resolve() != path.resolve()


def _module_name(path: Path) -> str:
    """Returns the module name under which to import a function's file.

    The file's own stem is preferred, because only then can a new process import the module to
    unpickle its objects. A file that has relative imports, or that would shadow another module,
    goes into _PACKAGE instead.
    """
    if not _has_relative_import(path) and not _would_hide_a_module(path):
        return path.stem
    package = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
    package.submodule_search_locations = [str(path.parent)]
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(package)
    return f"{_PACKAGE}.{path.stem.replace('.', '_')}"


def _import_file(path: Path) -> ModuleType:
    spec = None
    if pinned(path).is_file() and path.suffix == ".py":
        name = _module_name(path)
        loader = PinnedLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    if spec is None or spec.loader is None:
        raise InputError(f"there is no Python file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with pinned_reads(path):
        spec.loader.exec_module(module)
    return module


@functools.cache
def _import_source(source: str) -> ModuleType:
    is_file = source.startswith("/")
    # Installed packages come first, so that every import that works in verl means the same here.
    # rankherd's folder comes last, so that its helper.py cannot shadow one beside the function.
    installed = [folder for folder in sys.path if Path(folder).resolve() != _OUR_FOLDER]
    neighbours = [str(Path(source).parent)] if is_file else []
    sys.path[:] = [*installed, *neighbours, str(_OUR_FOLDER)]
    pin_imports()
    write_through(Path(source))
    return _import_file(Path(source)) if is_file else importlib.import_module(source)


def import_value(target: str) -> Any:
    """Returns what `target` names, or None. A file is imported once, for all of its names.

    `target` is FILE.py:NAME with an absolute path, or MODULE:NAME.
    """
    source, _, name = target.rpartition(":")
    return getattr(_import_source(source), name, None)


def import_function(target: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    function: Callable[..., Any] | None = import_value(target)
    if not callable(function):
        members = vars(_import_source(source))
        defined = [key for key, value in members.items() if inspect.isfunction(value)]
        raise InputError(
            f"{source} has no function '{name}'; it has {', '.join(defined) or 'none'}"
        )
    return function
