"""This module detects a reward's signature: verl's per-response or batch form, or TRL's form."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rankherd._hosts.channel import InputError
from rankherd._hosts.reward_arguments import (
    VERL_ANSWER,
    VERL_NAMES,
    Progress,
    PromptGroup,
    trl_arguments,
    verl_arguments,
    verl_batch_arguments,
)

_TRL_NAMES = ("prompts", "completions", "completion_ids", "environments")
_ANSWER_NAMES = ("ground_truth", "gt", "gold", "label", "target", "reference", "expected")
_ANSWER_WORDS = {*_ANSWER_NAMES, "truth", "true", "correct", "right", "ref", "golden", "oracle"}
_RESPONSE_WORDS = ("response", "completion", "output", "pred", "text", "solution_str")
_OTHER_WORDS = ("prompt", "question", "query", "problem", "context", "source", "info")
# This dummy group is never passed to a reward. It serves to find the arguments that a form provides
# even if the data has no columns.
_BARE_GROUP = PromptGroup('{"prompt": "", "columns": {}}', [""], [[]], Progress(), [""], [])


class Form(Protocol):
    returns_list: bool
    columns_needed: Sequence[str]
    """The data columns that the reward needs. VERL_ANSWER means the answer, in whichever column."""

    def call(self, function: Callable[..., Any], group: PromptGroup) -> Any:
        """Calls `function` on `group`, which has one response unless `returns_list` is set."""


def _is_response_and_answer(response: str, answer: str) -> bool:
    """Returns whether these parameter names clearly mean the response and the answer, in order."""
    if _ANSWER_WORDS.intersection(response.lower().split("_")):
        return False
    if any(word in response for word in _OTHER_WORDS):
        return False
    if answer in _ANSWER_NAMES:
        return True
    return answer == "answer" and any(word in response for word in _RESPONSE_WORDS)


def _ways_to_call(signature: inspect.Signature) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
    """Yields the candidate ways to call a reward, as (positional arguments, keyword arguments).

    No candidate passes a value to a parameter whose name says that it expects a different one.
    """
    parameters = signature.parameters.values()
    declared = list(signature.parameters)
    required = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    if len(required) == 2 and not set(required) <= set(VERL_NAMES):
        optional = [name for name in ("data_source", "extra_info") if name in declared]
        if _is_response_and_answer(*required):
            yield ("solution_str", "ground_truth"), optional
        if _is_response_and_answer(*reversed(required)):
            yield ("ground_truth", "solution_str"), optional
    yield (), VERL_NAMES
    if "solution_str" in declared:
        yield (), [name for name in VERL_NAMES if name in declared]
    if any(VERL_NAMES.index(name) != i for i, name in enumerate(declared) if name in VERL_NAMES):
        return
    # A parameter with a default of its own, such as a tolerance, must not be filled by position.
    options = [
        i
        for i, p in enumerate(parameters)
        if isinstance(p.default, int | float | str)
        and p.kind != p.KEYWORD_ONLY
        and p.name not in VERL_NAMES
    ]
    for count in (4, 3):
        if count <= min(options, default=count):
            yield VERL_NAMES[:count], ()


@dataclass
class _VerlForm:
    by_position: Sequence[str]
    by_name: Sequence[str]
    returns_list: bool = False
    columns_needed: Sequence[str] = ()

    def call(self, function: Callable[..., Any], group: PromptGroup) -> Any:
        values = verl_arguments(group.rows()[0], group.texts[0])
        named = {name: values[name] for name in self.by_name}
        return function(*(values[name] for name in self.by_position), **named)


class _ListForm:
    """This form calls a reward with batched arguments: lists with one item for each response."""

    returns_list = True

    def __init__(
        self, signature: inspect.Signature, offer: Callable[[PromptGroup], dict[str, Any]]
    ):
        parameters = signature.parameters.values()
        self._offer = offer
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        always = offer(_BARE_GROUP)
        self.columns_needed: Sequence[str] = [
            p.name for p in self._named if p.default is p.empty and p.name.lower() not in always
        ]

    def call(self, function: Callable[..., Any], group: PromptGroup) -> Any:
        offered = self._offer(group)
        any_case = {name.strip().lower(): value for name, value in offered.items()}
        arguments = dict(offered) if self._takes_all else {}
        for name in (parameter.name for parameter in self._named):
            if name in offered or name.lower() in any_case:
                arguments[name] = offered.get(name, any_case.get(name.lower()))
        return function(**arguments)


def _reads(function: functools.partial[Any], parameter: str) -> bool:
    """Returns whether the function's bytecode mentions `parameter`.

    Declaring the answer does not mean that a reward needs it. verl passes an answer to every
    reward, and many rewards, such as format checks, ignore it.
    """
    body = inspect.unwrap(function.func)
    code = getattr(body, "__code__", None) or getattr(type(body).__call__, "__code__", None)
    operands = [step.argval for step in dis.get_instructions(code)] if code else []
    # An operand may be a tuple, because one instruction can load two variables.
    return any(parameter in (names if isinstance(names, tuple) else [names]) for names in operands)


def reads_environments(function: functools.partial[Any]) -> bool:
    """Returns whether a reward declares `environments`, or looks it up among its `**kwargs`."""
    declared = inspect.signature(function).parameters
    return "environments" in declared or (
        _reads(function, "environments") and any(p.kind == p.VAR_KEYWORD for p in declared.values())
    )


def form_of(function: functools.partial[Any], target: str) -> Form:
    signature = inspect.signature(function)
    declared = list(signature.parameters)
    if set(_TRL_NAMES).intersection(declared) and "solution_str" not in declared:
        return _ListForm(signature, trl_arguments)
    if "solution_strs" in declared:
        batch_form = _ListForm(signature, verl_batch_arguments)
        if not batch_form.columns_needed:
            batch_form.columns_needed = [VERL_ANSWER] if _reads(function, "ground_truths") else []
            return batch_form
    else:
        for by_position, by_name in _ways_to_call(signature):
            try:
                bound = signature.bind(*by_position, **{name: name for name in by_name})
            except TypeError:
                continue
            given = bound.arguments.items()
            reads = any(_reads(function, name) for name, value in given if value == "ground_truth")
            return _VerlForm(by_position, by_name, columns_needed=[VERL_ANSWER] if reads else [])
    raise InputError(
        f"{target} takes {signature}; a reward takes (data_source, solution_str, ground_truth, "
        "extra_info=None), (response, ground_truth), or (prompts, completions, **columns)"
    )
