"""This module chooses the parser of a model's tool calls."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankherd._conversations.call_formats import format_of
from rankherd._conversations.tool_calls import MALFORMED, Call, Message, ReplyParser
from rankherd._data.columns import Messages
from rankherd._data.tokenizer import Tokenizer


class _Declared(ReplyParser):
    """A tokenizer may declare how its replies are parsed, which transformers then does.

    `known` is the parser for the calls that the template writes. It tells how a call begins, and so
    where the content ends.
    """

    def __init__(self, tokenizer: Any, takes_prefix: bool, known: ReplyParser | None) -> None:
        self._known = known
        self._tokenizer = tokenizer
        self._takes_prefix = takes_prefix

    def parse(self, text: str, tools: list[Any], prompt: list[int], tokens: list[int]) -> Message:
        with suppress(*MALFORMED):
            options = {"prefix": prompt} if self._takes_prefix else {}
            found = self._tokenizer.parse_response(tokens, **options)
            calls = [call.get("function", call) for call in found.get("tool_calls") or []]
            if calls:
                if self._known is not None:
                    found = {"content": text[: self._known.settled(text)]}
                return {
                    **{key: value for key, value in found.items() if isinstance(value, str)},
                    "role": "assistant",
                    "content": found.get("content") or "",
                    "tool_calls": [Call(c["name"], c.get("arguments")).checked() for c in calls],
                }
        return {"role": "assistant", "content": text}

    def opening(self, name: str | None) -> str | None:
        return self._known.opening(name) if self._known else None

    def settled(self, text: str) -> int:
        return self._known.settled(text) if self._known else 0


def _declared_parser(
    folder: Path, tokenizer: Tokenizer, known: ReplyParser | None
) -> ReplyParser | None:
    if not any(map(tokenizer.has_setting, ("response_schema", "response_template"))):
        return None
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    from transformers import PreTrainedTokenizerFast

    # Since release 5.13, the parser takes the prompt too, and reads another setting.
    takes_prefix = "prefix" in inspect.signature(PreTrainedTokenizerFast.parse_response).parameters
    if not tokenizer.has_setting("response_template" if takes_prefix else "response_schema"):
        return None
    return _Declared(PreTrainedTokenizerFast.from_pretrained(folder), takes_prefix, known)


def parser_for(
    folder: Path, tokenizer: Tokenizer, render: Callable[[Messages, list[Any]], str]
) -> ReplyParser | None:
    """Returns the tokenizer's own parser, or else the one for the calls that `render` writes."""
    known = format_of(render)
    return _declared_parser(folder, tokenizer, known) or known
