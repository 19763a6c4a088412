"""This module finds what a row of supervised fine-tuning gives the model, and what it trains."""

import math
from typing import Any

from rankherd._data.columns import (
    Columns,
    Messages,
    as_messages,
    as_text,
    lookup,
    missing,
    unpacked,
)
from rankherd._data.text_files import Row
from rankherd._hosts.channel import InputError

_CONVERSATION_KEYS = ("messages", "conversations")
_USUAL_COMPLETION = "completion"
_USUAL_PROMPT = "prompt"
_TEXT = "text"
_SHAREGPT_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "observation": "tool",
}


def _from_sharegpt(row: Row, message: Any) -> Any:
    if not isinstance(message, dict) or not isinstance(name := message.get("from"), str):
        return message
    if name.lower() not in _SHAREGPT_ROLES:
        raise InputError(
            f"{row.place}: a turn is from {name!r:.40}, which a chat template might silently leave "
            "out; convert the row to `messages`, with any `tool_calls`"
        )
    role = _SHAREGPT_ROLES[name.lower()]
    return {"role": role, "content": message.get("value"), "weight": message.get("weight")}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_written(row: Row, cell: Any) -> Any:
    """Parquet gives each tool call the arguments of all calls, with None where it had none."""
    return _without_nulls(cell) if row.has_schema else cell


def _with_calls_as_written(row: Row, messages: Messages) -> Messages:
    return [
        m | {"tool_calls": _as_written(row, m["tool_calls"])} if m.get("tool_calls") else m
        for m in messages
    ]


class SftColumns:
    """SftColumns reads the forms of row that TRL's and verl's supervised trainers read."""

    def __init__(self, data: dict[str, Any], columns: Columns) -> None:
        self._prompt_key: str = data["prompt_key"]
        self._completion_key: str = data["completion_key"]
        self._has_template = data["chat_template"] != "none"
        self._columns = columns

    def parts(self, row: Row) -> tuple[str, str] | tuple[Messages, Messages]:
        """Returns the part that is only read, and the part that is trained.

        If these are messages, only the assistant's turns of the second part are trained.
        """
        if self._columns.images(row):
            raise InputError(f"{row.place}: the row has images, and sft reads only text")
        prompt = lookup(row.fields, self._prompt_key)
        completion = lookup(row.fields, self._completion_key)
        # pandas writes NaN for an empty cell.
        if isinstance(completion, float) and math.isnan(completion):
            raise missing(row, self._completion_key, "completion_key")
        if completion not in (None, "", []):
            return self._pair(row, completion)
        if self._completion_key == _USUAL_COMPLETION:
            # Data with a `messages` column often has a `prompt` column too, for its first question.
            keys = _CONVERSATION_KEYS if self._prompt_key == _USUAL_PROMPT else ()
            for key in (*keys, self._prompt_key):
                if not isinstance(cell := unpacked(lookup(row.fields, key)), list):
                    continue
                messages = self._with_system(row, self._messages(row, key, cell))
                # A prompt that ends with a question lacks its completion, even if it has examples.
                if key != self._prompt_key or messages[-1]["role"] == "assistant":
                    return [], messages
            if prompt is None and isinstance(text := lookup(row.fields, _TEXT), str):
                return "", text
        raise missing(row, self._completion_key, "completion_key")

    def arguments(self, row: Row) -> dict[str, Any]:
        """Returns the row's own arguments for the chat template."""
        own = unpacked(row.fields.get("chat_template_kwargs"))
        arguments = dict(own) if isinstance(own, dict) else {}
        if tools := unpacked(row.fields.get("tools")):
            arguments["tools"] = _as_written(row, tools)
        arguments["enable_thinking"] = row.fields.get(
            "enable_thinking", arguments.get("enable_thinking")
        )
        return {name: value for name, value in arguments.items() if value is not None}

    def _pair(self, row: Row, completion: Any) -> tuple[str, str] | tuple[Messages, Messages]:
        prompt = self._columns.prompt(row)
        if isinstance(completion, list):
            reply = self._messages(row, self._completion_key, completion)
        elif isinstance(prompt, str) and not self._has_template:
            return prompt, as_text(completion)
        else:
            reply = [{"role": "assistant", "content": as_text(completion)}]
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self._with_system(row, _with_calls_as_written(row, given)), reply

    @staticmethod
    def _with_system(row: Row, messages: Messages) -> Messages:
        system = row.fields.get("system")
        if not system or not isinstance(system, str) or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": system}, *messages]

    @staticmethod
    def _messages(row: Row, key: str, cell: list[Any]) -> Messages:
        parts = [
            p
            for m in cell
            if isinstance(m, dict) and isinstance(m.get("content"), list)
            for p in m["content"]
        ]
        if any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts):
            raise InputError(f"{row.place}: '{key}' has more than text, and sft reads only text")
        if messages := as_messages([_from_sharegpt(row, message) for message in cell]):
            return _with_calls_as_written(row, messages)
        raise InputError(
            f"{row.place}: '{key}' must be a list of messages that each have a 'role' and text as "
            "their 'content'"
        )
