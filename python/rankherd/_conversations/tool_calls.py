"""This module finds the tool calls in a model's reply. A malformed call is plain text."""

import inspect
import json
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankherd._data.columns import Messages
from rankherd._data.tokenizer import Tokenizer
from rankherd._hosts.channel import InputError

Message = dict[str, Any]
Call = tuple[Any, Any]
"""A tool's name and its arguments, neither of which has been checked."""

_MAX_DEPTH = 64
_THINKING_END = "</think>"
_TRUTHS = ("True", "False")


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


def _call_of(name: Any, arguments: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    if not isinstance(name, str) or not isinstance(function["arguments"], dict):
        raise ValueError("a call needs a name and a JSON object of arguments")
    check_arguments(function)
    return {"type": "function", "function": function}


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
            with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
                content, calls = self._split(text[start:], tools)
                if calls:
                    found = [_call_of(*call) for call in calls]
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


class _Tagged(ReplyParser):
    """Each call stands between <tool_call> tags, after any content."""

    marker = "<tool_call>"
    _CALL = re.compile(r"<tool_call>(.*?)</tool_call>\s*", re.DOTALL)

    def _split(self, text: str, tools: list[Any]) -> tuple[str, list[Call]]:
        content, calls = text.partition(self.marker)[0], []
        at = len(content)
        while found := self._CALL.match(text, at):
            calls.append(self._read(found[1], tools))
            at = found.end()
        return content.rstrip("\n"), calls if at == len(text) else []

    def _read(self, body: str, tools: list[Any]) -> Call:
        raise NotImplementedError

    def settled(self, text: str) -> int:
        before = text.partition(self.marker)[0]
        return len(without_start_of(before, [self.marker]).rstrip("\n"))


class _TaggedJson(_Tagged):
    """Qwen2.5, Qwen3 and Hermes write a call as JSON."""

    def _read(self, body: str, tools: list[Any]) -> Call:
        call = json.loads(body)
        return call["name"], call.get("arguments")

    def opening(self, name: str | None) -> str:
        return '<tool_call>\n{"name": "' + (f'{name}", "arguments":' if name else "")


def _typed(tool_name: str, texts: dict[str, str], tools: list[Any]) -> dict[str, Any]:
    """Reads each argument as JSON if it can, unless the tool's schema says that it is a string."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    schemas = (functions.get(tool_name, {}).get("parameters") or {}).get("properties", {})
    arguments: dict[str, Any] = dict(texts)
    for name, text in texts.items():
        if schemas.get(name, {}).get("type") != "string":
            with suppress(ValueError):
                arguments[name] = json.loads(text.lower() if text in _TRUTHS else text)
    return arguments


class _TaggedXml(_Tagged):
    """Qwen3.5 and Qwen3-Coder write each argument between tags, and a string without quotes."""

    _FUNCTION = re.compile(r"\s*<function=([^\n>]+)>(.*)</function>\s*", re.DOTALL)
    _PARAMETER = re.compile(r"<parameter=([^\n>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)

    def _read(self, body: str, tools: list[Any]) -> Call:
        if not (found := self._FUNCTION.fullmatch(body)):
            raise ValueError("the call names no function")
        return found[1], _typed(found[1], dict(self._PARAMETER.findall(found[2])), tools)

    def opening(self, name: str | None) -> str:
        return "<tool_call>\n<function=" + (f"{name}>\n" if name else "")


class _TaggedPairs(_Tagged):
    """GLM-4.5 writes the tool's name, and then each argument's name and value between tags."""

    _FUNCTION = re.compile(r"([^\s<>{]+)\s*(<arg_key>.*</arg_value>)?\s*", re.DOTALL)
    _PAIR = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)

    def _read(self, body: str, tools: list[Any]) -> Call:
        if not (found := self._FUNCTION.fullmatch(body)):
            raise ValueError("the call names no function")
        return found[1], _typed(found[1], dict(self._PAIR.findall(found[2] or "")), tools)

    def opening(self, name: str | None) -> str:
        return "<tool_call>" + (name or "")


class _BareJson(ReplyParser):
    """Llama 3 writes one call as its whole reply."""

    def _split(self, text: str, tools: list[Any]) -> tuple[str, list[Call]]:
        call = json.loads(text)
        return "", [(call["name"], call["parameters"])]

    def opening(self, name: str | None) -> str:
        return '{"name": "' + (f'{name}", "parameters":' if name else "")

    def settled(self, text: str) -> int:
        return 0 if text.lstrip()[:1] in ("", "{") else len(text)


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
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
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
                    "tool_calls": [_call_of(call["name"], call.get("arguments")) for call in calls],
                }
        return {"role": "assistant", "content": text}

    def opening(self, name: str | None) -> str | None:
        return self._known.opening(name) if self._known else None

    def settled(self, text: str) -> int:
        return self._known.settled(text) if self._known else 0


def without_start_of(text: str, marks: list[str]) -> str:
    """Returns `text` without an end that could be the start of one of `marks`."""
    longest = max(map(len, marks), default=1) - 1
    for start in range(max(0, len(text) - longest), len(text)):
        if any(mark.startswith(text[start:]) for mark in marks):
            return text[:start]
    return text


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
    known = _known_parser(render)
    return _declared_parser(folder, tokenizer, known) or known


def _known_parser(render: Callable[[Messages, list[Any]], str]) -> ReplyParser | None:
    parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "."}}}
    tool = {"name": "probe", "description": ".", "parameters": parameters}
    messages: Messages = [
        {"role": "user", "content": "."},
        {"role": "assistant", "content": "", "tool_calls": [_call_of("probe", {"text": "."})]},
        {"role": "tool", "name": "probe", "content": "."},
    ]
    try:
        text = render(messages, [{"type": "function", "function": tool}])
    except InputError:
        return None
    # Whitespace is ignored, since templates of one kind differ in it.
    written = "".join(text.split())
    for parser in (_TaggedJson(), _TaggedXml(), _TaggedPairs(), _BareJson()):
        if "".join(parser.opening("probe").split()) in written:
            return parser
    return None
