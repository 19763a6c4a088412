"""Imports and calls a user's reward function. Needs only the standard library."""

import importlib.util
import inspect
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rankherd.channel import InputError

_PARAMETERS = ("data_source", "solution_str", "ground_truth", "extra_info")


def _import_function(target: str) -> Callable[..., Any]:
    file, _, name = target.rpartition(":")
    path = Path(file)
    # Under its own name the module can be pickled, unless that would hide another module.
    module_name = path.stem if path.stem not in sys.modules else f"{path.stem}_reward"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"reward: there is no Python file {path}")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"{path} has no function '{name}'; it has {', '.join(defined) or 'none'}")
    return function


def _to_score(result: Any) -> float | None:
    if isinstance(result, dict):
        if "score" not in result:
            raise TypeError(f"the reward returned a dict without 'score': {list(result)}")
        result = result["score"]
    if result is None:
        return None
    if not hasattr(result, "__float__"):
        raise TypeError(f"the reward returned {result!r:.100}, which is not a number")
    score = float(result)
    if math.isinf(score):
        raise ValueError(f"the reward returned {score}, of which no mean can be taken")
    return None if math.isnan(score) else score


def _ways_to_call(signature: inspect.Signature) -> Iterator[tuple[Sequence[str], bool]]:
    """Which arguments to pass, and whether by name. No way gives one the meaning of another."""
    declared = list(signature.parameters)
    if "completions" in declared:  # TRL's form, which takes lists.
        return
    yield _PARAMETERS, True
    if "solution_str" in declared:
        yield [name for name in _PARAMETERS if name in declared], True
    if all(_PARAMETERS.index(name) == i for i, name in enumerate(declared) if name in _PARAMETERS):
        yield _PARAMETERS, False
        yield _PARAMETERS[:3], False


class RewardFunction:
    """`target` is FILE.py:FUNCTION, with verl's signature."""

    def __init__(self, target: str) -> None:
        self._function = _import_function(target)
        if inspect.iscoroutinefunction(self._function):
            raise InputError(f"{target} is async, which this version does not support")
        signature = inspect.signature(self._function)
        for names, by_name in _ways_to_call(signature):
            self._names, self._by_name = names, by_name
            try:
                self._apply(signature.bind, dict.fromkeys(_PARAMETERS))
            except TypeError:
                continue
            return
        raise InputError(
            f"{target} takes {signature}; a reward takes "
            "(data_source, solution_str, ground_truth, extra_info=None)"
        )

    def score(self, response: str, context: str) -> float | None:
        """None leaves the sample unscored."""
        values = {**json.loads(context), "solution_str": response}
        return _to_score(self._apply(self._function, values))

    def _apply(self, function: Callable[..., Any], values: dict[str, Any]) -> Any:
        arguments = {name: values[name] for name in self._names}
        return function(**arguments) if self._by_name else function(*arguments.values())
