"""Imports and calls a user's reward function. Needs only the standard library."""

import asyncio
import functools
import importlib.util
import inspect
import itertools
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankherd.channel import InputError, describe
from rankherd.reward_forms import Group, form_of

Grade = dict[str, Any]
"""As worker/reward/python_reward.cc reads it."""

_MAX_EXTRAS = 64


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
    if result is None:
        return None
    if not hasattr(result, "__float__"):
        raise TypeError(f"the reward returned {result!r:.100}, which is not a number")
    score = float(result)
    if math.isinf(score):
        raise ValueError(f"the reward returned {score}, of which no mean can be taken")
    return None if math.isnan(score) else score


def _numbers_among(extras: dict[Any, Any]) -> dict[str, float]:
    numbers = {}
    for key, value in extras.items():
        try:
            number = None if isinstance(value, str) else _to_score(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):  # Such as from a tensor.
            continue
        if number is not None:
            numbers[str(key)[:100]] = number
    return dict(itertools.islice(numbers.items(), _MAX_EXTRAS))


class RewardFunction:
    """`target` is FILE.py:FUNCTION. It is also given `kwargs`, by name."""

    def __init__(self, target: str, kwargs: dict[str, Any]) -> None:
        function = _import_function(target)
        try:
            inspect.signature(function).bind_partial(**kwargs)
        except TypeError as error:
            raise InputError(f"{target} does not take its `kwargs`: {error}") from error
        self._function = functools.partial(function, **kwargs)
        self._form = form_of(self._function, target)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.takes_groups = self.is_async or self._form.returns_list

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all calls, since a reward may keep connections that belong to it."""
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        return loop

    def score(
        self,
        context: str,
        texts: list[str],
        tokens: list[list[int]],
        timeout: float,
        step: int,
        total_steps: int,
    ) -> list[Grade]:
        size = len(texts) if self._form.returns_list else 1
        groups = [
            Group(json.loads(context), texts[i : i + size], tokens[i : i + size], step, total_steps)
            for i in range(0, len(texts), size)
        ]
        if self.is_async:
            tasks = [self._loop.create_task(self._await(group, timeout)) for group in groups]
            return [grade for task in tasks for grade in self._loop.run_until_complete(task)]
        (group,) = groups
        result = self._form.call(self._function, group)
        if inspect.isawaitable(result):  # From an async function behind a decorator.
            result = self._loop.run_until_complete(result)
        return self._grades(result, group)

    async def _await(self, group: Group, timeout: float) -> list[Grade]:
        async def attempt() -> list[Grade]:
            try:
                return self._grades(await self._form.call(self._function, group), group)
            except (Exception, SystemExit) as error:
                return [describe(error)] * len(group.texts)

        try:
            return await asyncio.wait_for(attempt(), timeout)
        except (asyncio.TimeoutError, asyncio.CancelledError) as error:
            late = isinstance(error, asyncio.TimeoutError)
            return [{**describe(error), "late": late}] * len(group.texts)

    def _grades(self, returned: Any, group: Group) -> list[Grade]:
        if not self._form.returns_list:
            return [self._grade(returned, group)]
        count = len(group.texts)
        if isinstance(returned, str | dict) or not hasattr(returned, "__len__"):
            raise TypeError(f"the reward returned {returned!r:.100}, and not a list of scores")
        if len(returned) != count:
            raise ValueError(f"the reward returned {len(returned)} scores for {count} responses")
        return [self._grade(result, group) for result in returned]

    def _grade(self, result: Any, group: Group) -> Grade:
        extras = dict(group.logged)
        if isinstance(result, dict):
            if "score" not in result:
                raise TypeError(f"the reward returned a dict without 'score': {list(result)}")
            extras.update(result)
            result = extras.pop("score")
        grade: Grade = {"extras": _numbers_among(extras)}
        score = _to_score(result)
        # In TRL, no score means that this reward does not apply, and the others still count.
        if score is not None or not self._form.returns_list:
            grade["score"] = score
        return grade
