"""This module finds what a row of supervised fine-tuning gives the model, and what it trains."""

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
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, dict) or not isinstance(role := message.get("from"), str):
        return message
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": message.get("value")}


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
        if completion not in (None, "", []):
            return self._pair(row, completion)
        if self._completion_key == _USUAL_COMPLETION:
            # Data with a `messages` column often has a `prompt` column too, for its first question.
            keys = _CONVERSATION_KEYS if self._prompt_key == _USUAL_PROMPT else ()
            for key in (*keys, self._prompt_key):
                if isinstance(cell := unpacked(lookup(row.fields, key)), list):
                    return [], self._messages(row, key, cell)
            if prompt is None and isinstance(text := lookup(row.fields, _TEXT), str):
                return "", text
        raise missing(row, self._completion_key, "completion_key")

    def arguments(self, row: Row) -> dict[str, Any]:
        """Returns the row's own arguments for the chat template."""
        own = unpacked(row.fields.get("chat_template_kwargs"))
        arguments = dict(own) if isinstance(own, dict) else {}
        if tools := unpacked(row.fields.get("tools")):
            arguments["tools"] = tools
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
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, reply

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
        if messages := as_messages(list(map(_from_sharegpt, cell))):
            return messages
        raise InputError(
            f"{row.place}: '{key}' must be a list of messages that each have a 'role' and text as "
            "their 'content'"
        )
