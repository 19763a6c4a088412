"""Turns a data file's rows into checked, tokenized prompts, and keeps them compactly."""

import difflib
import itertools
import json
import math
import re
from array import array
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from rankherd.channel import InputError
from rankherd.rows import Row, read_rows
from rankherd.tokenizer import Tokenizer

_BATCH_ROWS = 1024
_NUMBER = re.compile(r"[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")


class _Prompt(NamedTuple):
    row: int
    tokens: "array[int]"
    answer: str
    context: str


def _lookup(fields: dict[str, Any], key: str) -> Any:
    """A key that is not there as it stands may be a dotted path."""
    if key in fields:
        return fields[key]
    value: Any = fields
    for step in key.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _missing(row: Row, key: str, setting: str) -> InputError:
    if key in row.fields:
        return InputError(f"{row.place}: '{key}' is empty")
    by_lower_case = {name.lower(): name for name in row.fields}
    near = difflib.get_close_matches(key.lower(), by_lower_case, n=1)
    advice = (
        f"did you mean data.{setting}={by_lower_case[near[0]]}?" if near else f"set data.{setting}"
    )
    present = ", ".join(itertools.islice(row.fields, 20)) or "no field"
    return InputError(f"{row.place}: there is no '{key}' (the row has {present}); {advice}")


def _as_text(answer: Any) -> str:
    if isinstance(answer, float):
        # With no exponent, and without the ".0" that exporters give to a column of whole numbers.
        return format(Decimal(repr(answer)).normalize(), "f")
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def _with_integers(value: Any) -> Any:
    """Protobuf carries every number as a float, and a template would print 2 as 2.0."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class PromptSet:
    """`data` is the job's section of that name. `answer_needed` is number, any or none."""

    def __init__(
        self, tokenizer: Tokenizer, data: dict[str, Any], answer_needed: str, vocab_size: int
    ) -> None:
        self._tokenizer = tokenizer
        self._data = data
        self._variables = _with_integers(data["chat_template_kwargs"])
        self._answer_needed = answer_needed
        self._vocab_size = vocab_size
        self._path = Path(data["train"])
        self._prompts: list[_Prompt] = []
        self.overlong = 0
        self.longest = 0

        rows = enumerate(read_rows(self._path))
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            self._add_batch(batch)

    def __len__(self) -> int:
        return len(self._prompts)

    def get(self, index: int) -> dict[str, Any]:
        prompt = self._prompts[index]
        return {**prompt._asdict(), "tokens": prompt.tokens.tolist()}

    def _add_batch(self, batch: list[tuple[int, Row]]) -> None:
        texts = [self._text_of(row) for _, row in batch]
        for templated, run in itertools.groupby(zip(batch, texts, strict=True), lambda x: x[1][1]):
            rows, run_texts = zip(*run, strict=True)
            encoded = self._tokenizer.encode([text for text, _ in run_texts], templated)
            for (number, row), tokens in zip(rows, encoded, strict=True):
                self._add(number, row, tokens)

    def _text_of(self, row: Row) -> tuple[str, bool]:
        """The prompt's text, and whether the chat template wrote it."""
        key = self._data["prompt_key"]
        prompt = _lookup(row.fields, key)
        if prompt in (None, "", []):
            raise _missing(row, key, "prompt_key")
        if _lookup(row.fields, self._data["image_key"]):
            raise InputError(f"{row.place}: the row has images, and only text models are supported")
        if isinstance(prompt, str):
            if self._data["chat_template"] == "none":
                return prompt, False
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt, list) or not all(
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str) or message.get("tool_calls"))
            for message in prompt
        ):
            raise InputError(
                f"{row.place}: '{key}' must be text, or a list of messages that each have a "
                "'role' and text as their 'content'"
            )
        if self._tokenizer.template is None:
            raise InputError(
                f"{row.place}: the model has no chat template; give prompts as text, "
                "and set data.chat_template=none"
            )
        try:
            return self._tokenizer.render(prompt, self._variables), True
        except Exception as error:
            raise InputError(f"{row.place}: the chat template refuses this row: {error}") from error

    def _answer_of(self, row: Row) -> Any:
        key = self._data["answer_key"]
        answer = _lookup(row.fields, key)
        # pandas writes NaN for an empty cell.
        empty = answer in (None, "") or (isinstance(answer, float) and math.isnan(answer))
        if empty and self._answer_needed != "none":
            raise _missing(row, key, "answer_key")
        if self._answer_needed == "number":
            final = _as_text(answer).rpartition("####")[2]
            if len(_NUMBER.findall(final)) != 1:
                raise InputError(
                    f"{row.place}: the gsm8k reward needs one number in '{key}', "
                    f"or after its ####; it has {final.strip()[:60]!r}"
                )
        return answer

    def _add(self, number: int, row: Row, tokens: list[int]) -> None:
        answer = self._answer_of(row)
        if not tokens:
            raise InputError(f"{row.place}: the prompt has no tokens")
        if max(tokens) >= self._vocab_size:
            raise InputError(
                f"{row.place}: the tokenizer gives token {max(tokens)}, "
                f"and the model has only {self._vocab_size}"
            )
        limit = self._data["max_prompt_tokens"]
        if len(tokens) > limit:
            if self._data["overlong"] == "error":
                raise InputError(
                    f"{row.place}: the prompt has {len(tokens)} tokens, and "
                    f"data.max_prompt_tokens is {limit}; raise it, or set data.overlong to drop "
                    "or truncate"
                )
            self.overlong += 1
            if self._data["overlong"] == "drop":
                return
            tokens = tokens[-limit:]  # The end holds the question and the assistant's cue.
        self.longest = max(self.longest, len(tokens))

        used = (self._data["prompt_key"], self._data["answer_key"], "data_source")
        others = {name: value for name, value in row.fields.items() if name not in used}
        context = {
            "data_source": row.fields.get("data_source", self._path.stem),
            "ground_truth": answer,
            "extra_info": row.fields.get("extra_info", others),
        }
        text = "" if answer is None else _as_text(answer)
        self._prompts.append(_Prompt(number, array("i", tokens), text, json.dumps(context)))
