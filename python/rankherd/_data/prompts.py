"""This module reads and checks the prompts of a data split.

Tokenizing is most of the cost of reading, so a prompt is tokenized only when it is drawn, unless it
might be too long or be rejected by the chat template.
"""

import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from rankherd._data.chat_template import ChatTemplate
from rankherd._data.columns import IMAGE_MARK, Columns, Messages, as_text, check_single_turn
from rankherd._data.rows import read_rows
from rankherd._data.spool import Spool
from rankherd._data.text_files import Row
from rankherd._data.tokenizer import Tokenizer
from rankherd._data.truncation import Truncation
from rankherd._hosts.channel import InputError

if TYPE_CHECKING:
    from rankherd._data.image_prompts import ImagePrompts
    from rankherd._data.images import Grid

_ALWAYS_TOKENIZED_ROWS = 1024
_MAX_COLUMNS = 1024
# Progress is reported at this interval while the data is read, so that a slow start is not taken
# for a hang.
REPORT_SECONDS = 10
# This margin for each message covers the tokens that a tokenizer adds, and text that it splits
# differently at the message's edges.
_TOKEN_MARGIN_PER_MESSAGE = 8


class Limits(NamedTuple):
    vocab_size: int
    prompt_positions: int
    """The model's context length minus rollout.max_new_tokens."""
    single_turn: bool = True
    """This is False if the job has episodes, or its own driver, which may run conversations."""


class _Encoded(NamedTuple):
    tokens: list[int]
    image_starts: list[int]


class PromptSet:
    """A PromptSet holds the usable rows of one data split, and tokenizes them on demand.

    `data` is the job's `data` section. `images` is None if the model reads only text.
    """

    RESULTS: ClassVar[tuple[str, ...]] = (
        "column_names",
        "notices",
        "checksum",
        "has_answers",
        "overlong",
        "longest",
    )

    def __init__(
        self,
        tokenizer: Tokenizer,
        data: dict[str, Any],
        columns: Columns,
        limits: Limits,
        images: "ImagePrompts | None",
    ) -> None:
        self._tokenizer = tokenizer
        self._data = data
        self._columns = columns
        self._limits = limits
        self._images = images
        self._limit: int = data["max_prompt_tokens"]
        self._template = ChatTemplate.of_job(tokenizer, data)
        self.own_template = self._template.own_source()
        self._all_tokens_fit = tokenizer.size() <= limits.vocab_size
        self._overhead_by_roles: dict[tuple[str, ...], int] = {}
        self.column_names: dict[str, Any] = {}
        self.rows = Spool(block=1 if images else 64)
        self._rows_read = 0
        self.notices: list[str] = []
        self.checksum = 0
        """The CRC32 of the rows without their images' bytes. It stays 0 for a text-only model."""
        self.has_answers = False
        self.overlong = 0
        self.longest = 0
        """The length of the longest prompt that was tokenized during read().

        It exceeds `prompt_positions` if the length of any usable prompt does.
        """

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, paths: list[Path], report: Callable[[str], None], trains: bool) -> None:
        row, marked, has_images = None, None, False
        reported = time.monotonic()
        for row in (row for path in paths for row in read_rows(path, self._data["prompt_key"])):
            prompt = self._columns.prompt(row)
            if self._limits.single_turn:
                check_single_turn(row)
            self.has_answers |= self._columns.answer(row) is not None
            if self._images:
                text = self._columns.all_but_pixels(row)
                self.checksum = zlib.crc32(text.encode(), self.checksum)
                if self._columns.images(row):
                    has_images = True
                elif marked is None and self._columns.marks_image(row):
                    marked = row
            elif trains and not self.notices:
                self.notices += filter(None, [self._columns.explain_unread_image(row)])
            if self._surely_fits(row, prompt) or self._admits(row, prompt):
                self.rows.append((self._rows_read, *row))
            if len(self.column_names) < _MAX_COLUMNS:
                self.column_names.update(row.fields)
            self._rows_read += 1
            if time.monotonic() - reported >= REPORT_SECONDS:
                reported = time.monotonic()
                report(f"checking the data, at {row.place}")
        if row is not None and not self.has_answers:
            self._columns.check_answer_key(row)
        if row is not None and self._images and not has_images:
            self.notices.append(self._columns.explain_lack_of_images(row, marked, trains))
        if marked is not None:
            self.notices.append(f"{marked.place} has no image, so its {IMAGE_MARK} stays text")

    def get(self, index: int) -> dict[str, Any]:
        number, *stored = self.rows[index]
        row = Row(*stored)
        prompt = self._columns.prompt(row)
        grids: list[Grid] = []
        pixels: list[str] = []
        if self._images:
            grids, pixels = self._images.decode(row, self._columns.images(row))

        def fits(shorter: str | Messages) -> bool:
            return self._fits(self._encode(row, shorter, grids))

        encoded = self._encode(row, prompt, grids)
        truncated = None
        if not self._fits(encoded):
            truncated = self._truncation(prompt).longest_that(fits)
            encoded = self._encode(row, truncated, grids)
        if encoded is None or not self._fits(encoded):
            raise self._too_long(row, "the prompt has", encoded, "raise it")
        images = [
            {"start": start, **grid._asdict(), "pixels": own}
            for start, grid, own in zip(encoded.image_starts, grids, pixels, strict=True)
        ]
        return {
            "row": number,
            "tokens": encoded.tokens,
            "images": images,
            "answer": as_text(self._columns.answer(row)),
            "source": as_text(self._columns.source(row)),
            "context": self._columns.context(row, self.column_names | row.fields, truncated),
        }

    def _surely_fits(self, row: Row, prompt: str | Messages) -> bool:
        """Returns True if the prompt is known to be short enough without being tokenized.

        Every token covers at least one byte, so a text's size in bytes bounds its number of tokens.
        """
        if self._rows_read < _ALWAYS_TOKENIZED_ROWS or not self._all_tokens_fit or self._images:
            return False
        roles: tuple[str, ...] = ()
        if isinstance(prompt, str):
            size = len(prompt.encode())
        elif any(value for m in prompt for k, value in m.items() if k not in ("role", "content")):
            return False
        else:
            roles = tuple([message["role"] for message in prompt])
            size = sum([len(message["content"].encode()) for message in prompt])
        if roles not in self._overhead_by_roles:
            frame = [{"role": role, "content": "."} for role in roles] or "."
            seams = _TOKEN_MARGIN_PER_MESSAGE * max(1, len(roles))
            tokens = self._tokenizer.encode(*self._text_of(row, frame))
            self._overhead_by_roles[roles] = len(tokens) + seams
        most = size + self._overhead_by_roles[roles]
        positions = self._limits.prompt_positions
        return most <= self._limit and (most <= positions or self.longest > positions)

    def _admits(self, row: Row, prompt: str | Messages) -> bool:
        grids = self._images.check(row, self._columns.images(row)) if self._images else []
        encoded = self._encode(row, prompt, grids)
        if encoded is not None and self._fits(encoded):
            self.longest = max(self.longest, len(encoded.tokens))
            return True
        self.overlong += 1
        if self._data["overlong"] == "drop":
            return False
        if self._data["overlong"] == "error":
            advice = "raise it, or set data.overlong to drop or truncate"
            raise self._too_long(row, "the prompt has", encoded, advice)
        shortest = self._encode(row, self._truncation(prompt).shortest(), grids)
        if not self._fits(shortest):
            advice = "raise it, or set data.overlong to drop: only the user's text is cut"
            if grids:
                advice = "raise it, lower data.max_pixels, or drop the row: no image is cut"
            raise self._too_long(row, "even when truncated, the prompt has", shortest, advice)
        self.longest = self._limit
        return True

    def _fits(self, encoded: _Encoded | None) -> bool:
        return encoded is not None and len(encoded.tokens) <= self._limit

    def _truncation(self, prompt: str | Messages) -> Truncation:
        return Truncation(prompt, self._images.marks if self._images else ())

    def _too_long(self, row: Row, what: str, encoded: _Encoded | None, advice: str) -> InputError:
        length = len(encoded.tokens) if encoded else f"over {2 * self._limit}"
        return InputError(
            f"{row.place}: {what} {length} tokens, and data.max_prompt_tokens is {self._limit}; "
            + advice
        )

    def _encode(self, row: Row, prompt: str | Messages, grids: "list[Grid]") -> _Encoded | None:
        """Tokenizes a prompt. Returns None if it is far too long to count its tokens."""
        tokens = self._tokenizer.encode_unless_huge(*self._text_of(row, prompt), self._limit)
        if tokens is None:
            return None
        if not tokens:
            raise InputError(f"{row.place}: the prompt has no tokens")
        if max(tokens) >= self._limits.vocab_size:
            raise InputError(
                f"{row.place}: the tokenizer gives token {max(tokens)}, "
                f"and the model has only {self._limits.vocab_size}"
            )
        if self._images:
            return _Encoded(*self._images.expand(row.place, tokens, grids))
        return _Encoded(tokens, [])

    def _text_of(self, row: Row, prompt: str | Messages) -> tuple[str, bool]:
        """Returns the prompt's text, with one token per image, and whether a template made it."""
        if not isinstance(prompt, str) or self._data["chat_template"] != "none":
            return self._render(row, prompt), True
        if self._images and (sources := self._columns.images(row)):
            return self._images.in_text(prompt, len(sources)), False
        return prompt, False

    def _render(self, row: Row, prompt: str | Messages) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._images and (sources := self._columns.images(row)):
            messages = self._images.in_messages(messages, len(sources))
        return self._template.render_at(row.place, messages)
