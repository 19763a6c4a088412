"""Finds a user's reward function in a file or a module. Needs only the standard library."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rankherd.channel import InputError

_OUR_FOLDER = Path(__file__).resolve().parents[1]


def _free_name(path: Path) -> str:
    """Under its own name a module can be pickled, but it must not hide an installed one."""
    name = path.stem.replace(".", "_")
    if name not in sys.modules:
        found = importlib.util.find_spec(name)
        if found is None or (found.origin and Path(found.origin).resolve() == path.resolve()):
            return name
    return f"{name}_reward"


def _import_file(path: Path) -> ModuleType:
    name = _free_name(path)
    # As a package whose modules are its neighbours, the file can say `from .helper import ONE`.
    spec = importlib.util.spec_from_file_location(
        name, path, submodule_search_locations=[str(path.parent)]
    )
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"reward: there is no Python file {path}")
    # Its neighbours come last, so that every import that works in verl has the same meaning here.
    sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_function(target: str) -> Callable[..., Any]:
    """`target` is FILE.py:FUNCTION with an absolute path, or MODULE:FUNCTION."""
    # Our own helper.py must not pass for a neighbour of that name.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != _OUR_FOLDER]
    source, _, name = target.rpartition(":")
    module = _import_file(Path(source)) if "/" in source else importlib.import_module(source)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(
            f"{source} has no function '{name}'; it has {', '.join(defined) or 'none'}"
        )
    return function
