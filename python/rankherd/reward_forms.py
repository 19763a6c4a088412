"""The signatures that a reward may have: verl's for one response or for many, and TRL's."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol

from rankherd.channel import InputError

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL = ("prompts", "completions", "completion_ids")


@dataclass
class Group:
    """Responses to one prompt. `context` is from columns.py."""

    context: dict[str, Any]
    texts: list[str]
    tokens: list[list[int]]
    step: int
    total_steps: int
    logged: dict[str, Any] = field(default_factory=dict)
    """What the reward has passed to log_metric."""


class Form(Protocol):
    returns_list: bool

    def call(self, function: Callable[..., Any], group: Group) -> Any:
        """Unless the form returns a list, the group has one response."""


def _ways_to_call(signature: inspect.Signature) -> Iterator[tuple[Sequence[str], bool]]:
    """Which arguments to pass, and whether by name. No way gives one the meaning of another."""
    declared = list(signature.parameters)
    yield _VERL, True
    if "solution_str" in declared:
        yield [name for name in _VERL if name in declared], True
    if any(_VERL.index(name) != i for i, name in enumerate(declared) if name in _VERL):
        return
    # An option of the function's own, such as a tolerance, keeps its default.
    options = [
        i
        for i, p in enumerate(signature.parameters.values())
        if isinstance(p.default, int | float | str)
        and p.kind != p.KEYWORD_ONLY
        and p.name not in _VERL
    ]
    for count in (4, 3):
        if count <= min(options, default=count):
            yield _VERL[:count], False


@dataclass
class _VerlForm:
    names: Sequence[str]
    by_name: bool
    returns_list: bool = False

    def call(self, function: Callable[..., Any], group: Group) -> Any:
        values = {**group.context, "solution_str": group.texts[0]}
        arguments = {name: values[name] for name in self.names}
        return function(**arguments) if self.by_name else function(*arguments.values())


class _ListForm:
    """Every argument is a list with an item for each response."""

    returns_list = True

    def __init__(self, signature: inspect.Signature, offer: Callable[[Group], dict[str, Any]]):
        parameters = signature.parameters.values()
        self._offer = offer
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def call(self, function: Callable[..., Any], group: Group) -> Any:
        offered = self._offer(group)
        any_case = {name.strip().lower(): value for name, value in offered.items()}
        arguments = dict(offered) if self._takes_all else {}
        for parameter in self._named:
            name = parameter.name
            if name in offered or name.lower() in any_case:
                arguments[name] = offered.get(name, any_case.get(name.lower()))
            elif parameter.default is parameter.empty:
                columns = ", ".join(group.context["columns"]) or "no other"
                raise TypeError(f"the reward wants a column '{name}', and the data has {columns}")
        return function(**arguments)


def _trl_arguments(group: Group) -> dict[str, Any]:
    prompt, count = group.context["prompt"], len(group.texts)
    conversations = [[{"role": "assistant", "content": text}] for text in group.texts]
    return {
        **{name: [value] * count for name, value in group.context["columns"].items()},
        "prompts": [prompt] * count,
        "completions": group.texts if isinstance(prompt, str) else conversations,
        "completion_ids": group.tokens,
        "trainer_state": SimpleNamespace(global_step=group.step - 1, max_steps=group.total_steps),
        "log_metric": group.logged.__setitem__,
        "log_extra": lambda column, values: None,
    }


def _verl_batch_arguments(group: Group) -> dict[str, Any]:
    repeated = {f"{n}s": [group.context[n]] * len(group.texts) for n in _VERL if n in group.context}
    return {**repeated, "solution_strs": group.texts}


def form_of(function: Callable[..., Any], target: str) -> Form:
    signature = inspect.signature(function)
    declared = list(signature.parameters)
    if set(_TRL).intersection(declared) and "solution_str" not in declared:
        return _ListForm(signature, _trl_arguments)
    if "solution_strs" in declared:
        return _ListForm(signature, _verl_batch_arguments)
    for names, by_name in _ways_to_call(signature):
        form = _VerlForm(names, by_name)
        try:
            form.call(signature.bind, Group(dict.fromkeys(_VERL), [""], [[]], 0, 0))
        except TypeError:
            continue
        return form
    raise InputError(
        f"{target} takes {signature}; a reward takes (data_source, solution_str, ground_truth, "
        "extra_info=None), or (prompts, completions, **columns)"
    )
