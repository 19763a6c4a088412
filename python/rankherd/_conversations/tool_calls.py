"""This module defines how tool calls are found in a reply. A malformed call is plain text."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

Message = dict[str, Any]

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""These are the exceptions that reading a malformed call may raise."""

_MAX_DEPTH = 64
_THINKING_END = "</think>"


class Call(NamedTuple):
    """The name and the arguments are as the model wrote them, and have not been checked."""

    name: Any
    arguments: Any
    id: str | None = None
    """This is set only if the chat template demands an id, which the tool's result repeats."""

    def checked(self) -> dict[str, Any]:
        """Returns the call as a part of a message, or raises ValueError."""
        function = {
            "name": self.name,
            "arguments": {} if self.arguments is None else self.arguments,
        }
        if not isinstance(self.name, str) or not isinstance(function["arguments"], dict):
            raise ValueError("a call needs a name and a JSON object of arguments")
        check_arguments(function)
        return {"type": "function", "function": function} | ({"id": self.id} if self.id else {})


def check_arguments(value: Any, depth: int = 0) -> None:
    """Raises ValueError unless `value` is a dict that can be stored and passed on as JSON."""
    if depth > _MAX_DEPTH or (depth == 0 and not isinstance(value, dict)):
        raise ValueError(f"arguments must be a JSON object, nested at most {_MAX_DEPTH} deep")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("an argument is not a finite number")
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_arguments(item, depth + 1)


def with_reasoning_apart(message: Message) -> Message:
    """Moves a reply's thinking from `content` to `reasoning_content`, as TRL's messages have it."""
    thought, end, rest = message["content"].partition(_THINKING_END)
    if not end:
        return message
    reasoning = thought.removeprefix("<think>").strip("\n")
    return (
        message
        | {"content": rest.lstrip()}
        | ({"reasoning_content": reasoning} if reasoning else {})
    )


class ReplyParser:
    """A ReplyParser reads one way of writing tool calls."""

    def parse(self, text: str, tools: list[Any], prompt: list[int], tokens: list[int]) -> Message:
        """Returns the reply as a message. `text` is the text of `tokens`, which follow `prompt`."""
        # A call in the thinking does not count, but a call's argument may mention the end tag.
        thought, end, _ = text.partition(_THINKING_END)
        for start in (len(thought + end), 0) if end else (0,):
            with suppress(*MALFORMED):
                content, calls = self._split(text[start:], tools)
                if calls:
                    found = [call.checked() for call in calls]
                    return {
                        "role": "assistant",
                        "content": text[:start] + content,
                        "tool_calls": found,
                    }
        return {"role": "assistant", "content": text}

    def _split(self, text: str, tools: list[Any]) -> tuple[str, list[Call]]:
        raise NotImplementedError

    def opening(self, name: str | None) -> str | None:
        """Returns the start of a call of this tool or of any, or None if that is not known."""
        return None

    def settled(self, text: str) -> int:
        """Returns how much of an unfinished reply is content, whatever follows."""
        return 0


def without_start_of(text: str, marks: list[str]) -> str:
    """Returns `text` without an end that could be the start of one of `marks`."""
    longest = max(map(len, marks), default=1) - 1
    for start in range(max(0, len(text) - longest), len(text)):
        if any(mark.startswith(text[start:]) for mark in marks):
            return text[:start]
    return text
