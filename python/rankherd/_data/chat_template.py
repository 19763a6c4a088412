"""This module renders a conversation as `apply_chat_template` in transformers does.

It does not import transformers, which would add 1.7 s to the start of every job. The tests check
that the two give the same results.
"""

import json
import secrets
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from rankherd._data.columns import Messages
from rankherd._data.text_files import read_lines
from rankherd._data.tokenizer import Tokenizer
from rankherd._hosts.channel import InputError

# This stands in for a reply, to show where the template's text after that reply begins.
REPLY_MARK = f"reply{secrets.token_hex(12)}"
_KEY = "data.chat_template_kwargs"
# These arguments of apply_chat_template change only the type of its result, so they are ignored.
_FORM_ARGUMENTS = ("tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask")
# These arguments of apply_chat_template would change a prompt's length. They are rejected, because
# data.max_prompt_tokens and data.overlong decide the length.
_LENGTH_ARGUMENTS = ("truncation", "max_length", "padding", "tokenizer_kwargs")
# For continue_final_message, this marker shows where the last message ends in the rendered text.
# Whether its trailing space survives shows whether the template trims messages.
_END_MARK = "RANKHERD_CONTINUES_HERE "


class _GenerationTag(jinja2.ext.Extension):
    """This extension accepts {% generation %}, which marks assistant turns and adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_from_template(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _compile(source: str, now: datetime) -> jinja2.Template:
    # A template comes with a downloaded model, so it runs in the sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json  # Jinja's built-in tojson would escape HTML.
    return environment.from_string(
        source,
        globals={
            "raise_exception": _raise_from_template,
            "strftime_now": lambda format: now.strftime(format),
        },
    )


def _with_end_mark(value: Any, field: str) -> Any:
    """Appends _END_MARK to a message's text, or to the last text among its parts."""
    if isinstance(value, str):
        return value + _END_MARK
    texts = [i for i, part in enumerate(value or []) if "text" in part]
    if not texts:
        raise ValueError(f"its last message has no {field} to continue")
    parts, last = list(value), texts[-1]
    parts[last] = {**parts[last], "text": parts[last]["text"] + _END_MARK}
    return parts


def _with_calls_in_content(message: dict[str, Any]) -> dict[str, Any]:
    """Adds a message's tool calls to its content, in the form of Hermes, unless it has them."""
    content = message.get("content") or ""
    if not message.get("tool_calls") or content.rstrip().endswith("</tool_call>"):
        return message
    parts = [content] if content else []
    for call in message["tool_calls"]:
        function = call.get("function", call)
        given = function.get("arguments") or {}
        arguments = json.loads(given) if isinstance(given, str) else given
        text = _to_json({"name": function["name"], "arguments": arguments})
        parts.append(f"<tool_call>\n{text}\n</tool_call>")
    return message | {"content": "\n".join(parts)}


class ChatTemplate:
    """A ChatTemplate renders conversations with `file`, or else the model's Jinja template.

    `arguments` are keyword arguments of apply_chat_template. The template always sees `now` as the
    current time, so that a prompt does not depend on when it is drawn.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        file: Path | None,
        arguments: dict[str, Any],
        now: datetime,
        system_prompt: str | None = None,
    ) -> None:
        self._system_prompt = system_prompt
        self._now = now
        self._tokenizer = tokenizer
        self._file = file
        for name in _LENGTH_ARGUMENTS:
            if arguments.get(name):
                raise InputError(
                    f"{_KEY}.{name} is not supported; data.max_prompt_tokens and data.overlong "
                    "decide a prompt's length"
                )
        given = {k: v for k, v in arguments.items() if k not in _FORM_ARGUMENTS + _LENGTH_ARGUMENTS}
        self._chosen = given.pop("chat_template", None)
        if file and self._chosen is not None:
            raise InputError(f"data.chat_template and {_KEY}.chat_template are both set; keep one")
        continued = given.pop("continue_final_message", False)
        if continued and given.get("add_generation_prompt"):
            raise InputError(
                f"{_KEY} has both continue_final_message and add_generation_prompt; keep one"
            )
        self._continued_field: str | None = None
        if continued:
            self._continued_field = continued if isinstance(continued, str) else "content"
        defaults = {"tools": None, "documents": None, "add_generation_prompt": not continued}
        self._variables = tokenizer.special_tokens | defaults | given

    @classmethod
    def of_job(cls, tokenizer: Tokenizer, data: dict[str, Any]) -> "ChatTemplate":
        """Returns the template that the job's `data` section asks for.

        The section may also have `tools`, the JSON of the tools that the template is to show.
        """
        file = None if data["chat_template"] in ("auto", "none") else Path(data["chat_template"])
        arguments, now = (
            json.loads(data["chat_template_kwargs"]),
            datetime.fromisoformat(data["date"]),
        )
        if "tools" in data:
            arguments["tools"] = json.loads(data["tools"])
        return cls(tokenizer, file, arguments, now, data.get("system_prompt"))

    def own_source(self) -> str | None:
        """Returns the template's text if it comes from the job's own file."""
        return "".join(read_lines(self._file)) if self._file else None

    def render_at(
        self, place: str, given: Messages, arguments: dict[str, Any] | None = None
    ) -> str:
        """Works like render(), but adds the job's system prompt, and names `place` in any error."""
        # Fields that are None are removed. Parquet gives every message the fields of all messages,
        # and chat templates test which fields are present.
        messages = [{k: v for k, v in m.items() if v is not None or k == "content"} for m in given]
        if self._system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        try:
            return self.render(messages, arguments)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        except Exception as error:
            raise InputError(f"{place}: the chat template refuses this row: {error}") from error

    def render(self, messages: Messages, arguments: dict[str, Any] | None = None) -> str:
        """Returns the conversation as text, up to the point where the model's response begins.

        `arguments` replace those of the job, and no message is then continued. Raises InputError if
        the template is at fault. Any other exception means that the messages are at fault.
        """
        if self._only_describes_calls:
            messages = list(map(_with_calls_in_content, messages))
        field = self._continued_field
        if field is None or arguments:
            return self._template.render(
                self._variables | (arguments or {}) | {"messages": messages}
            )
        last = {**messages[-1], field: _with_end_mark(messages[-1].get(field), field)}
        text = self._template.render(self._variables | {"messages": [*messages[:-1], last]})
        before, mark, after = text.rpartition(_END_MARK.strip())
        if not mark:
            raise ValueError(f"it leaves out the last message's {field}, which is to be continued")
        return before if after.startswith(" ") else before.rstrip()

    @cached_property
    def _only_describes_calls(self) -> bool:
        """SmolLM3's template tells the model how to call a tool, but leaves out `tool_calls`."""
        source = self._source()[1]
        return "<tool_call>" in source and "arguments" in source and "tool_calls" not in source

    @cached_property
    def _template(self) -> jinja2.Template:
        origin, source = self._source()
        try:
            return _compile(source, self._now)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of {origin}: {error.message}") from error

    def _source(self) -> tuple[str, str]:
        """Returns the template's name for use in error messages, and its source text."""
        if self._file:
            return str(self._file), "".join(read_lines(self._file))
        templates = self._tokenizer.chat_templates()
        name = self._chosen
        if name is None:
            has_tools = self._variables["tools"] is not None
            name = "tool_use" if has_tools and "tool_use" in templates else "default"
        if isinstance(name, str) and name in templates:
            return "the model's chat template", templates[name]
        # The value counts as an inline template only if it contains "{". Otherwise a misspelt
        # template name would become the text of every prompt.
        if isinstance(name, str) and "{" in name:
            return f"{_KEY}.chat_template", name
        if templates:
            raise InputError(
                f"the model has no chat template named {name!r:.60}; set {_KEY}.chat_template to "
                f"one of {', '.join(sorted(templates))}, or name a file in data.chat_template"
            )
        raise InputError(
            "the model has no chat template; name a Jinja file in data.chat_template, or give "
            "prompts as text with data.chat_template=none"
        )
