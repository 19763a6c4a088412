"""This module reads the ways in which the supported families of models write tool calls."""

import ast
import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rankherd._conversations.tool_calls import Call, Message, ReplyParser, without_start_of
from rankherd._data.columns import Messages
from rankherd._hosts.channel import InputError

MARKER_ENDS = ("tool_call>", "function_calls>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
"""A special token that ends with one of these is a part of a call."""

_TRUTHS = ("True", "False")


class _AfterContent(ReplyParser):
    """The calls follow any content, and begin with `marker`."""

    marker: str

    def _split(self, text: str, tools: list[Any]) -> tuple[str, list[Call]]:
        content = text.partition(self.marker)[0]
        return content.rstrip("\n"), self._calls(text[len(content) :], tools)

    def _calls(self, text: str, tools: list[Any]) -> list[Call]:
        raise NotImplementedError

    def settled(self, text: str) -> int:
        before = text.partition(self.marker)[0]
        return len(without_start_of(before, [self.marker]).rstrip("\n"))


class _Tagged(_AfterContent):
    """Each call stands between <tool_call> tags."""

    marker = "<tool_call>"
    _CALL = re.compile(r"<tool_call>(.*?)</tool_call>\s*", re.DOTALL)

    def _calls(self, text: str, tools: list[Any]) -> list[Call]:
        calls, at = [], 0
        while found := self._CALL.match(text, at):
            calls.append(self._read(found[1], tools))
            at = found.end()
        return calls if at == len(text) else []

    def _read(self, body: str, tools: list[Any]) -> Call:
        raise NotImplementedError


class _TaggedJson(_Tagged):
    """Qwen2.5, Qwen3, SmolLM3 and Hermes write a call as JSON."""

    def _read(self, body: str, tools: list[Any]) -> Call:
        call = json.loads(body)
        return Call(call["name"], call.get("arguments"))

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
        return Call(found[1], _typed(found[1], dict(self._PARAMETER.findall(found[2])), tools))

    def opening(self, name: str | None) -> str:
        return "<tool_call>\n<function=" + (f"{name}>\n" if name else "")


class _TaggedPairs(_Tagged):
    """GLM-4.5 writes the tool's name, and then each argument's name and value between tags."""

    _FUNCTION = re.compile(r"([^\s<>{]+)\s*(<arg_key>.*</arg_value>)?\s*", re.DOTALL)
    _PAIR = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)

    def _read(self, body: str, tools: list[Any]) -> Call:
        if not (found := self._FUNCTION.fullmatch(body)):
            raise ValueError("the call names no function")
        return Call(found[1], _typed(found[1], dict(self._PAIR.findall(found[2] or "")), tools))

    def opening(self, name: str | None) -> str:
        return "<tool_call>" + (name or "")


class _Pythonic(_AfterContent):
    """OLMo 3 writes all calls between one pair of tags, each like a line of Python.

    The lines are not parsed as Python, in which `get-weather` and `from` could not be names.
    """

    marker = "<function_calls>"
    _CALLS = re.compile(r"<function_calls>(.*)</function_calls>\s*", re.DOTALL)
    _NAME = re.compile(r"\s*([\w.-]+)\(")
    _KEY = re.compile(r"\s*([^\s=(),]+)\s*=")
    _END = re.compile(r"\s*\)\s*")
    # A piece of a value is a string, a bracket or comma, or a run of other characters.
    _PIECE = re.compile(
        r"""("{3}|'{3}|"|')(?:\\.|(?!\1)[^\\])*\1|[][(){},]|[^][(){},"'\\]+""", re.DOTALL
    )

    def _calls(self, text: str, tools: list[Any]) -> list[Call]:
        source = found[1] if (found := self._CALLS.fullmatch(text)) else ""
        calls, at = [], 0
        while name := self._NAME.match(source, at):
            arguments, at = {}, name.end()
            while key := self._KEY.match(source, at):
                at = self._end_of_value(source, key.end())
                arguments[key[1]] = self._value(source[key.end() : at].strip())
                at += source[at] == ","
            if not (end := self._END.match(source, at)):
                raise ValueError("a call has more than named arguments")
            calls.append(Call(name[1], arguments))
            at = end.end()
        return calls if at == len(source) else []

    def _end_of_value(self, source: str, at: int) -> int:
        depth = 0
        while piece := self._PIECE.match(source, at):
            if depth == 0 and piece[0] in (",", ")"):
                return at
            depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
            at = piece.end()
        raise ValueError("a value has no end")

    @staticmethod
    def _value(text: str) -> Any:
        """The template writes a value as JSON, and the model may write a literal of Python."""
        with suppress(ValueError):
            return json.loads(text)
        try:
            return json.loads(json.dumps(ast.literal_eval(text)))
        except (SyntaxError, OverflowError, MemoryError) as error:  # The last is a deep nesting.
            raise ValueError("a value is not a literal") from error

    def opening(self, name: str | None) -> str:
        return self.marker + (f"{name}(" if name else "")


class _Mistral(_AfterContent):
    """Mistral's older models write a JSON list, and its newer ones a marker before each field.

    A call begins with `before`, the tool's name and `after`.
    """

    marker = "[TOOL_CALLS]"
    _HEAD = re.compile(r"\s*\[TOOL_CALLS\]\s*([^\s\[]+)(?:\[CALL_ID\](\w*))?\[ARGS\]\s*")
    _ID = re.compile(r"[0-9A-Za-z]{9}")

    def __init__(self, before: str, after: str) -> None:
        self._before, self._after = before, after

    def parse(self, text: str, tools: list[Any], prompt: list[int], tokens: list[int]) -> Message:
        """Mistral's templates refuse a call without such an id, which models often leave out."""
        message = super().parse(text, tools, prompt, tokens)
        digest, taken = hashlib.sha256(repr((prompt, tokens)).encode()), set()
        for call in message.get("tool_calls", ()):
            if not self._ID.fullmatch(call.get("id", "")) or call["id"] in taken:
                digest.update(b".")
                call["id"] = digest.hexdigest()[:9]
            taken.add(call["id"])
        return message

    def _calls(self, text: str, tools: list[Any]) -> list[Call]:
        if not self._HEAD.match(text):
            listed = json.loads(text.removeprefix(self.marker))
            return [Call(c["name"], c.get("arguments"), str(c.get("id", ""))) for c in listed]
        calls, at = [], 0
        while found := self._HEAD.match(text, at):
            arguments, at = json.JSONDecoder().raw_decode(text, found.end())
            calls.append(Call(found[1], arguments, found[2]))
        return [] if text[at:].strip() else calls

    def opening(self, name: str | None) -> str:
        return self.marker + self._before + (name + self._after if name else "")


class _BareJson(ReplyParser):
    """Llama 3 writes one call as its whole reply."""

    def _split(self, text: str, tools: list[Any]) -> tuple[str, list[Call]]:
        call = json.loads(text)
        return "", [Call(call["name"], call["parameters"])]

    def opening(self, name: str | None) -> str:
        return '{"name": "' + (f'{name}", "parameters":' if name else "")

    def settled(self, text: str) -> int:
        return 0 if text.lstrip()[:1] in ("", "{") else len(text)


_FORMATS = (
    _TaggedJson(),
    _TaggedXml(),
    _TaggedPairs(),
    _Pythonic(),
    _Mistral('[{"name": "', '", "arguments":'),
    _Mistral(' [{"name": "', '", "arguments":'),
    _Mistral("", "[ARGS]"),
    _Mistral("", "[CALL_ID]"),
    _BareJson(),
)


def format_of(render: Callable[[Messages, list[Any]], str]) -> ReplyParser | None:
    """Returns the parser for the calls that a chat template writes."""
    parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "."}}}
    tool = {"name": "probe", "description": ".", "parameters": parameters}
    call = Call("probe", {"text": "."}, "123456789")
    messages: Messages = [
        {"role": "user", "content": "."},
        {"role": "assistant", "content": "", "tool_calls": [call.checked()]},
        {"role": "tool", "name": "probe", "tool_call_id": call.id, "content": "."},
    ]
    try:
        text = render(messages, [{"type": "function", "function": tool}])
    except InputError:
        return None
    # Templates of one kind differ in whitespace, so it only decides between formats that are alike.
    written = "".join(text.split())
    found = [one for one in _FORMATS if "".join(str(one.opening("probe")).split()) in written]
    return max(found, key=lambda one: str(one.opening("probe")) in text, default=None)
