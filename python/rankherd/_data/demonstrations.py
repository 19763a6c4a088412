"""This module reads the rows of supervised fine-tuning, and finds the tokens to train on.

Each assistant turn is trained in the context in which the model would generate it. So a
conversation is one sequence for as long as each turn's text extends that of the turn before. Where
the chat template rewrites earlier turns, as Qwen3's does with reasoning, a new sequence begins.
"""

import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from rankherd._data.chat_template import REPLY_MARK, ChatTemplate
from rankherd._data.columns import Columns, Messages
from rankherd._data.prompts import REPORT_SECONDS, Limits
from rankherd._data.rows import read_rows
from rankherd._data.sft_columns import SftColumns
from rankherd._data.spool import Spool
from rankherd._data.text_files import Row
from rankherd._data.tokenizer import Tokenizer
from rankherd._hosts.channel import InputError

# A text is cut to this many characters for each token of the limit before it is tokenized, because
# tokenizing takes much memory.
_MOST_CHARACTERS_PER_TOKEN = 64


class _Turn(NamedTuple):
    """The text before what is trained, and the text up to the end of what is trained."""

    before: str
    through: str
    templated: bool


class _Sequence(NamedTuple):
    tokens: "array[int]"
    # The start and the end of each run of trained tokens.
    trained: list[tuple[int, int]]


def _common_length(first: list[int], second: list[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _check_keeps_reasoning(row: Row, reply: dict[str, Any], rendered: str) -> None:
    """Some templates, such as DeepSeek-R1's, remove the reasoning even from the last turn."""
    inline = (reply.get("content") or "").rpartition("</think>")[0].rpartition("<think>")[2]
    if str(reply.get("reasoning_content") or inline).strip() not in rendered:
        raise InputError(
            f"{row.place}: the chat template leaves out the reply's reasoning, which would then "
            "not be trained; name a template that keeps it in data.chat_template"
        )


def _is_named_in(content: str, call: Any) -> bool:
    match call:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return f'"{name}"' in content or f"{name}(" in content
    return False


class DemonstrationSet:
    """A DemonstrationSet holds the tokenized rows of one data split.

    Its attributes and methods mean the same as those of PromptSet.
    """

    RESULTS: ClassVar[tuple[str, ...]] = ("overlong", "longest")

    def __init__(self, tokenizer: Tokenizer, data: dict[str, Any], limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._data = data
        self._vocab_size = limits.vocab_size
        self._limit: int = data["max_prompt_tokens"]
        self._columns = SftColumns(data, Columns(data, "none", reads_images=True))
        self._template = ChatTemplate.of_job(tokenizer, data)
        special = tokenizer.special_ids()
        self._stops = tuple(tokenizer.text_of(t) for t in tokenizer.stop_tokens() if t in special)
        self.rows = Spool(block=16)
        self.own_template = self._template.own_source()
        self.notices: list[str] = []
        self.checksum = 0
        self.overlong = 0
        self.longest = 0

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, paths: list[Path], report: Callable[[str], None]) -> None:
        key = self._data["prompt_key"]
        rows = (row for path in paths for row in read_rows(path, key, parse_numbers=False))
        reported = time.monotonic()
        for number, row in enumerate(rows):
            if sequences := self._sequences_of(row):
                self.rows.append((number, sequences))
                self.longest = max(self.longest, *(len(one.tokens) for one in sequences))
            if time.monotonic() - reported >= REPORT_SECONDS:
                reported = time.monotonic()
                report(f"tokenizing the data, at {row.place}")

    def get(self, index: int) -> dict[str, Any]:
        number, sequences = self.rows[index]
        found = [{"tokens": list(one.tokens), "trained": one.trained} for one in sequences]
        return {"row": number, "demonstrations": found}

    def _sequences_of(self, row: Row) -> list[_Sequence]:
        """Returns an empty list if the row is dropped for its length."""
        sequences: list[_Sequence] = []
        is_overlong = False
        for turn in self._turns_of(row):
            tokens, is_overlong = self._encode(row, turn.through, turn.templated)
            # Nothing comes before a sequence's first token, so the model cannot be trained on it.
            start = max(
                1, _common_length(self._encode(row, turn.before, turn.templated)[0], tokens)
            )
            if start < len(tokens):
                earlier = []
                if (
                    sequences
                    and list(sequences[-1].tokens) == tokens[:start][: len(sequences[-1].tokens)]
                ):
                    earlier = sequences.pop().trained
                sequences.append(_Sequence(array("i", tokens), [*earlier, (start, len(tokens))]))
            if is_overlong:
                break
        if is_overlong:
            return self._after_overlong(row, sequences)
        if not sequences:
            raise InputError(f"{row.place}: the row has nothing to train on; it needs a reply")
        return sequences

    def _after_overlong(self, row: Row, truncated: list[_Sequence]) -> list[_Sequence]:
        self.overlong += 1
        if self._data["overlong"] == "drop":
            return []
        limit = f"data.max_prompt_tokens, which is {self._limit}"
        if self._data["overlong"] == "error":
            raise InputError(
                f"{row.place}: the row has more tokens than {limit}; raise it, or set "
                "data.overlong to drop or truncate"
            )
        if not truncated:
            raise InputError(
                f"{row.place}: the row has nothing to train on within {limit}; raise it, or set "
                "data.overlong to drop"
            )
        return truncated

    def _encode(self, row: Row, text: str, templated: bool) -> tuple[list[int], bool]:
        """Returns the text's tokens up to the limit, and whether the text goes beyond it."""
        kept = text[: _MOST_CHARACTERS_PER_TOKEN * (self._limit + 1)]
        tokens = self._tokenizer.encode(kept, templated)
        if tokens and max(tokens) >= self._vocab_size:
            raise InputError(
                f"{row.place}: the tokenizer gives token {max(tokens)}, "
                f"and the model has only {self._vocab_size}"
            )
        return tokens[: self._limit], len(tokens) > self._limit or len(kept) < len(text)

    def _turns_of(self, row: Row) -> Iterator[_Turn]:
        given, trained = self._columns.parts(row)
        if isinstance(given, str) and isinstance(trained, str):
            end = self._tokenizer.special_tokens.get("eos_token", "")
            yield _Turn(given, given + trained.removesuffix(end) + end, templated=False)
            return
        messages = [*given, *trained]
        for index in range(max(1, len(given)), len(messages)):
            # In OpenAI's format, a weight of 0 marks a turn that is not to be trained on.
            if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0:
                before = self._render(row, messages[:index], add_generation_prompt=True)
                through = self._render(row, messages[: index + 1], add_generation_prompt=False)
                _check_keeps_reasoning(row, messages[index], through)
                self._check_keeps_calls(row, messages[: index + 1], through)
                if not through.rstrip().endswith(self._stops):
                    through += self._stop_after(row, messages, index)
                yield _Turn(before, through, templated=True)

    def _check_keeps_calls(self, row: Row, messages: Messages, rendered: str) -> None:
        """A template without tool calls, such as Gemma's, would make an empty reply of a call."""
        content = messages[-1].get("content") or ""
        # Some data has each call in the content as well, where it is trained.
        if all(_is_named_in(content, call) for call in messages[-1].get("tool_calls") or []):
            return
        without = [*messages[:-1], messages[-1] | {"tool_calls": None}]
        try:
            is_lost = self._render(row, without, add_generation_prompt=False) == rendered
        except InputError:
            return
        if is_lost:
            raise InputError(
                f"{row.place}: the chat template leaves out the reply's tool_calls, which would "
                "then not be trained; move them into its content, or name a template that writes "
                "them in data.chat_template"
            )

    def _stop_after(self, row: Row, messages: Messages, index: int) -> str:
        """Returns the stop token with which the message after a reply begins, if it has one.

        GLM's template has nothing that ends a reply, and the model stops at the next role's marker.
        """
        role = "tool" if messages[index].get("tool_calls") else "user"
        marked = [*messages[:index], {"role": "assistant", "content": REPLY_MARK}]
        marked += messages[index + 1 : index + 2] or [{"role": role, "content": "."}]
        after = ""
        with suppress(InputError):
            after = self._render(row, marked, add_generation_prompt=False).partition(REPLY_MARK)[2]
        return next((stop for stop in self._stops if after.startswith(stop)), "")

    def _render(self, row: Row, messages: Messages, **arguments: Any) -> str:
        return self._template.render_at(
            row.place, messages, self._columns.arguments(row) | arguments
        )
