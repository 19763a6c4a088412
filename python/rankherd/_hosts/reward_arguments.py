"""This module builds the arguments that verl and TRL pass to a reward function.

It needs only the standard library.
"""

import json
import math
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Number
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

VERL_ANSWER = "reward_model.ground_truth"
VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")


class Progress(NamedTuple):
    step: int = 0
    """The step that is being scored, counting from 1."""
    total_steps: int = 0
    epochs_per_step: float = 0


@dataclass
class PromptGroup:
    """A PromptGroup holds the responses to one prompt that one call of a reward scores.

    `context` is the JSON that Columns.context() in columns.py makes of the prompt's row.
    """

    context: str
    texts: list[str]
    tokens: list[list[int]]
    progress: Progress
    episodes: list[str]
    """Each response's JSON from _conversations/outcomes.py, or "" if it is not an episode."""
    environments: list[Any] | None = None
    logged: dict[str, list[Any]] = field(default_factory=dict)
    """The values that the reward has passed to log_metric, keyed by the metric's name."""
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """These are the lists that the reward has given to TRL's `log_extra`."""

    @classmethod
    def of_call(cls, call: dict[str, Any]) -> "PromptGroup":
        progress = Progress(**call["progress"])
        return cls(call["context"], call["texts"], call["tokens"], progress, call["episodes"])

    def rows(self) -> list[dict[str, Any]]:
        """Returns a copy of the row for each response, since a reward may change what it gets.

        The row of an episode has that under "episode".
        """
        return [
            json.loads(self.context) | {"episode": json.loads(episode) if episode else None}
            for episode in self.episodes
        ]


class NumberText(str):
    """A NumberText is a CSV answer such as "5". It is a string, as in verl, but also equals 5."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Number):
            return other == float(self) if isinstance(other, float) else other == Fraction(self)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __mul__(self, other: object) -> NoReturn:
        """Raises TypeError, because `*` would repeat the string and not multiply the number."""
        raise TypeError("a CSV answer is text; write float(ground_truth) to compute with it")

    __rmul__ = __mul__
    __hash__ = str.__hash__


def verl_arguments(row: dict[str, Any], response: str) -> dict[str, Any]:
    arguments = {name: row.get(name) for name in VERL_NAMES} | {"solution_str": response}
    if (written := row.get("answer_as_written")) is not None:
        arguments["ground_truth"] = NumberText(written)
    if episode := row["episode"]:
        arguments["solution_str"] = episode["text"]
        if isinstance(info := arguments["extra_info"], dict):
            messages = episode["opening"] + episode["completion"]
            info.update(messages=messages, num_turns=episode["verl_turns"])
    return arguments


def verl_batch_arguments(group: PromptGroup) -> dict[str, Any]:
    samples = list(map(verl_arguments, group.rows(), group.texts))
    return {f"{name}s": [sample[name] for sample in samples] for name in VERL_NAMES}


def _trainer_state(progress: Progress) -> SimpleNamespace:
    done = progress.step - 1
    return SimpleNamespace(
        global_step=done,
        max_steps=progress.total_steps,
        epoch=done * progress.epochs_per_step,
        num_train_epochs=math.ceil(round(progress.total_steps * progress.epochs_per_step, 9)),
        is_local_process_zero=True,
        is_world_process_zero=True,
    )


def trl_arguments(group: PromptGroup) -> dict[str, Any]:
    rows = group.rows()
    is_text = isinstance(rows[0]["prompt"], str)

    def completion(row: dict[str, Any], text: str) -> Any:
        if row["episode"]:
            return row["episode"]["completion"]
        return text if is_text else [{"role": "assistant", "content": text}]

    return {
        **{name: [row["columns"][name] for row in rows] for name in rows[0]["columns"]},
        **({} if group.environments is None else {"environments": group.environments}),
        "prompts": [row["episode"]["opening"] if row["episode"] else row["prompt"] for row in rows],
        "completions": list(map(completion, rows, group.texts)),
        "completion_ids": [
            row["episode"]["ids"] if row["episode"] else tokens
            for row, tokens in zip(rows, group.tokens, strict=True)
        ],
        "trainer_state": _trainer_state(group.progress),
        "log_metric": lambda name, value: group.logged.setdefault(name, []).append(value),
        "log_extra": lambda column, values: group.columns.update({column: list(values)}),
    }
