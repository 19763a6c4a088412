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
    """OLMo 3 writes all calls between one pair of tags, each as a line of Python."""

    marker = "<function_calls>"
    _CALLS = re.compile(r"<function_calls>(.*)</function_calls>\s*", re.DOTALL)

    def _calls(self, text: str, tools: list[Any]) -> list[Call]:
        source = found[1].strip() if (found := self._CALLS.fullmatch(text)) else ""
        try:
            return [self._read(line, source) for line in ast.parse(source).body]
        except (SyntaxError, MemoryError):  # The parser reports too deep a nesting as the latter.
            return []

    def _read(self, line: ast.stmt, source: str) -> Call:
        match line:
            case ast.Expr(ast.Call(func=ast.Name() | ast.Attribute() as name, args=[]) as call):
                values = {given.arg: self._value(given.value, source) for given in call.keywords}
                if None not in values:
                    return Call(ast.unparse(name), values)
        raise ValueError("a line is not a call with named arguments")

    @staticmethod
    def _value(node: ast.expr, source: str) -> Any:
        """The template writes a value as JSON, and the model may write a literal of Python."""
        with suppress(ValueError):
            return json.loads(ast.get_source_segment(source, node) or "")
        return json.loads(json.dumps(ast.literal_eval(node)))

    def opening(self, name: str | None) -> str:
        return self.marker + (f"{name}(" if name else "")


class _Mistral(_AfterContent):
    """Mistral's older models write a JSON list, and its newer ones a marker before each field.

    A call begins with `before`, the tool's name and `after`.
    """

    marker = "[TOOL_CALLS]"
    _HEAD = re.compile(r"\[TOOL_CALLS\]\s*([^\s\[]+)(?:\[CALL_ID\](\w*))?\[ARGS\]\s*")
    _ID = re.compile(r"[0-9A-Za-z]{9}")

    def __init__(self, before: str, after: str) -> None:
        self._before, self._after = before, after

    def parse(self, text: str, tools: list[Any], prompt: list[int], tokens: list[int]) -> Message:
        """Mistral's templates refuse a call without such an id, which models often leave out."""
        message = super().parse(text, tools, prompt, tokens)
        for index, call in enumerate(message.get("tool_calls", ())):
            if not self._ID.fullmatch(call.get("id", "")):
                call["id"] = hashlib.sha256(repr((prompt, index)).encode()).hexdigest()[:9]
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
    """Returns the parser for the calls that a chat template writes, or asks the model to write."""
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
    if found:
        return max(found, key=lambda one: str(one.opening("probe")) in text)
    # SmolLM3's template describes the format, and leaves the calls themselves in the content.
    return _TaggedJson() if '<tool_call>{"name":' in written and "probe" in written else None
