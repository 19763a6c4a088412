"""This module calls a user's reward function. It needs only the standard library."""

import asyncio
import functools
import hashlib
import inspect
import itertools
import json
import math
from typing import Any

from rankherd._hosts.channel import InputError, describe
from rankherd._hosts.function_import import import_function
from rankherd._hosts.reward_arguments import PromptGroup
from rankherd._hosts.reward_forms import form_of, reads_environments

Grade = dict[str, Any]
"""The result for one response, in the form that worker/reward/python_reward.cc reads."""

_MAX_EXTRAS = 64
_MAX_NOTES = 16
_MAX_NOTE_CHARACTERS = 8000


def to_score(result: Any) -> float | None:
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
            number = None if isinstance(value, str) else to_score(value)
        # An extra value that is not one number, such as a tensor with several elements, is skipped.
        except (TypeError, ValueError, OverflowError, RuntimeError):
            continue
        if number is not None:
            numbers[str(key)[:100]] = number
    return dict(itertools.islice(numbers.items(), _MAX_EXTRAS))


def _texts_among(extras: dict[Any, Any]) -> dict[str, str]:
    """A `pred` counts as text whatever its type, since the majority vote compares it."""
    texts = {
        str(key)[:100]: str(value)[:_MAX_NOTE_CHARACTERS]
        for key, value in extras.items()
        if isinstance(value, str) or (key == "pred" and value is not None)
    }
    return dict(itertools.islice(texts.items(), _MAX_NOTES))


def _mean(values: list[Any]) -> float | None:
    """Returns the mean of the values that a reward logged under one name, as TRL reports it."""
    numbers = [n for value in values for n in _numbers_among({"": value}).values()]
    return sum(numbers) / len(numbers) if numbers else None


class RewardFunction:
    """A RewardFunction calls the function that `target` names, passing `kwargs` by name."""

    def __init__(self, target: str, kwargs: dict[str, Any]) -> None:
        function = import_function(target)
        try:
            inspect.signature(function).bind_partial(**kwargs)
        except TypeError as error:
            raise InputError(f"{target} does not take its `kwargs`: {error}") from error
        self._function = functools.partial(function, **kwargs)
        self._form = form_of(self._function, target)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.takes_groups = self._form.returns_list
        self.columns_needed = self._form.columns_needed
        self.reads_environments = self.takes_groups and reads_environments(self._function)
        self.key = hashlib.sha256(json.dumps([target, kwargs]).encode()).hexdigest()[:16]
        """The name under which an episode carries this reward's grade, if it has been given one."""
        self._running: dict[asyncio.Task[list[Grade]], str] = {}

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """All calls share one event loop, because a reward may keep connections bound to it."""
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        return loop

    def score(
        self, calls: dict[str, dict[str, Any]], timeout: float, patience: float
    ) -> dict[str, list[Grade]]:
        """Starts `calls`, and returns the grades of the calls that have ended, by each call's id.

        A plain function gets one call, which ends here. The calls of an async function may end in
        a later request, because this waits at most `patience` seconds for one of them.
        """
        groups = {key: PromptGroup.of_call(call) for key, call in calls.items()}
        if not self.is_async:
            return {key: self._call(group) for key, group in groups.items()}
        for key, group in groups.items():
            self._running[self._loop.create_task(self._await(group, timeout))] = key
        waiting = asyncio.wait(self._running, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        ended, _ = self._loop.run_until_complete(waiting)
        keys = {task: self._running.pop(task) for task in ended}
        return {key: task.result() for task, key in keys.items()}

    def start(self, group: PromptGroup) -> Any:
        """Calls the function. Its result, once it has been awaited, is for grades()."""
        return self._form.call(self._function, group)

    def _given(self, group: PromptGroup) -> list[Grade] | None:
        """A reward that reads the environments has already run in the process that holds them."""
        if not self.reads_environments or not all(group.episodes):
            return None
        grades = [json.loads(episode)["grades"].get(self.key) for episode in group.episodes]
        return grades if all(grades) else None

    def _call(self, group: PromptGroup) -> list[Grade]:
        if given := self._given(group):
            return given
        result = self.start(group)
        if inspect.isawaitable(result):  # A plain decorator can hide that the function is async.
            result = self._loop.run_until_complete(result)
        return self.grades(result, group)

    async def _await(self, group: PromptGroup, timeout: float) -> list[Grade]:
        async def attempt() -> list[Grade]:
            try:
                return self._given(group) or self.grades(await self.start(group), group)
            except (Exception, SystemExit) as error:
                return [describe(error)] * len(group.texts)

        try:
            return await asyncio.wait_for(attempt(), timeout)
        except (asyncio.TimeoutError, asyncio.CancelledError) as error:
            late = isinstance(error, asyncio.TimeoutError)
            return [{**describe(error), "late": late}] * len(group.texts)

    def grades(self, returned: Any, group: PromptGroup) -> list[Grade]:
        if not self._form.returns_list:
            return [self._grade(returned, group, 0)]
        count = len(group.texts)
        if isinstance(returned, str | dict) or not hasattr(returned, "__len__"):
            raise TypeError(f"the reward returned {returned!r:.100}, and not a list of scores")
        if len(returned) != count:
            raise ValueError(f"the reward returned {len(returned)} scores for {count} responses")
        return [self._grade(result, group, index) for index, result in enumerate(returned)]

    def _grade(self, result: Any, group: PromptGroup, index: int) -> Grade:
        extras: dict[Any, Any] = {name: _mean(values) for name, values in group.logged.items()}
        columns = {name: own[index] for name, own in group.columns.items() if index < len(own)}
        if isinstance(result, dict):
            if "score" not in result:
                raise TypeError(f"the reward returned a dict without 'score': {list(result)}")
            extras.update(result)
            result = extras.pop("score")
        grade: Grade = {"extras": _numbers_among(extras), "notes": _texts_among(columns | extras)}
        score = to_score(result)
        # In TRL, a score of None means that this reward does not apply, and the other rewards still
        # count. The grade of a list-returning reward then has no "score" key.
        if score is not None or not self._form.returns_list:
            grade["score"] = score
        return grade
