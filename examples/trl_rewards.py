"""Two rewards in TRL's form. Each gets a list for every column, and returns a list of scores."""

import re
from typing import Any

Conversation = list[dict[str, str]]


def correct(completions: list[Conversation], answer: list[Any], **_: Any) -> list[float]:
    """1 where the last number in the response is the answer."""
    numbers = [re.findall(r"\d+(?:\.\d+)?", turns[0]["content"]) for turns in completions]
    return [
        float(bool(found) and float(found[-1]) == float(wanted))
        for found, wanted in zip(numbers, answer, strict=True)
    ]


def brief(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """From 1 for a single token towards 0."""
    return [1 / len(tokens) for tokens in completion_ids]
