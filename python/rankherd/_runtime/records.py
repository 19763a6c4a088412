"""This module converts rankherd.samples to and from what bindings/records.h takes."""

from collections.abc import Iterable
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

import numpy as np

from rankherd.samples import Completion, Episode, Floats, Prompt, PromptImage, Score, Sequence

_PER_TOKEN = [field.name for field in fields(Sequence)][2:]


def _with_text(record: dict[str, Any], *names: str) -> dict[str, Any]:
    return record | {name: record[name].decode(errors="replace") for name in names}


def arrays_of(lists: list[list[float]]) -> list[Floats]:
    return [np.array(values, np.float32) for values in lists]


def prompts_of(records: list[dict[str, Any]]) -> list[Prompt]:
    for record in records:
        record["images"] = [PromptImage(**image) for image in record["images"]]
    return [Prompt(**_with_text(record, "answer", "source", "context_json")) for record in records]


def _episode_of(record: dict[str, Any]) -> Episode:
    record["sequences"] = [
        Sequence(
            Prompt(
                own["prefix"]["tokens"],
                images=[PromptImage(**image) for image in own["prefix"]["images"]],
            ),
            own["tokens"],
            mask=own["mask"],
            rollout_logprobs=np.array(own["rollout_logprobs"], np.float32),
        )
        for own in record["sequences"]
    ]
    texts = ("messages_json", "reply", "context_json", "reward_name", "failure")
    return Episode(**_with_text(record, *texts))


def completions_of(records: list[dict[str, Any]]) -> list[Completion]:
    for record in records:
        record["logprobs"] = np.array(record["logprobs"], np.float32)
        record["episode"] = record["episode"] and _episode_of(record["episode"])
    return [Completion(**_with_text(record, "stop_string")) for record in records]


def scores_of(records: list[dict[str, Any]]) -> list[Score]:
    return [Score(**_with_text(record, "failure", "text")) for record in records]


def listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def native_sequences(sequences: Iterable[Sequence]) -> list[SimpleNamespace]:
    """Adjacent sequences with equal prefixes get the same object as their `prefix`."""
    natives: list[SimpleNamespace] = []
    for sequence in sequences:
        given = sequence.prefix
        if isinstance(given, str) or isinstance(sequence.tokens, str):
            raise TypeError("a Sequence takes tokens, and not text; see training.data.encode()")
        prompt = given if isinstance(given, Prompt) else Prompt(listed(given))
        prefix = SimpleNamespace(tokens=listed(prompt.tokens), images=prompt.images)
        if natives and natives[-1].prefix == prefix:
            prefix = natives[-1].prefix
        native = SimpleNamespace(prefix=prefix, tokens=listed(sequence.tokens))
        for name in _PER_TOKEN:
            values = listed(getattr(sequence, name))
            if isinstance(values, int | float):
                values = [values] * len(native.tokens)
            setattr(native, name, [] if values is None else values)
        native.mask = [bool(flag) for flag in native.mask]
        natives.append(native)
    return natives
