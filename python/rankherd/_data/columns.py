"""This module finds a data row's prompt, answer and images, and the values that a reward gets."""

import difflib
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

from rankherd._data.csv_rows import nested
from rankherd._data.text_files import Row
from rankherd._hosts.channel import InputError
from rankherd._hosts.reward_arguments import VERL_ANSWER

Messages = list[dict[str, Any]]

IMAGE_MARK = "<image>"

_NUMBER = re.compile(r"[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")
_SHARD = re.compile(r"(.+)-[0-9]{5}-of-[0-9]{5}(?:-[0-9a-f]{16})?")
_USUAL_ANSWER = "answer"
_USUAL_IMAGES = "images"
_TRL_IMAGE = "image"
_VERL_VIDEOS = "videos"
_VERL_ONE_TURN = "single_turn_agent"
_VERL_TURN_KEYS = ("tools_kwargs", "interaction_kwargs")
# These are the entries that verl adds to `extra_info` for a single-turn response.
_VERL_EXTRAS: dict[str, Any] = {"num_turns": None, "rollout_reward_scores": {}}


@functools.lru_cache(maxsize=256)
def _other_spelling(names: tuple[str, ...], key: str) -> str:
    return next((name for name in names if name.strip().lower() == key.lower()), key)


def _spelling_in(fields: dict[str, Any], key: str) -> str:
    return key if key in fields else _other_spelling(tuple(fields), key)


def lookup(fields: dict[str, Any], key: str) -> Any:
    """Returns the value of `key` in `fields`, or None if there is none.

    If no field has exactly that name, `key` may match in another letter case or as a dotted path.
    """
    if key in fields:
        return fields[key]
    name = _other_spelling(tuple(fields), key)
    if name in fields or "." not in key:
        return fields.get(name)
    head, _, rest = key.partition(".")
    inner = lookup(fields, head)
    return lookup(inner, rest) if isinstance(inner, dict) else None


def missing(row: Row, key: str, setting: str) -> InputError:
    if _spelling_in(row.fields, key) in row.fields or lookup(row.fields, key) is not None:
        return InputError(f"{row.place}: '{key}' is empty")
    by_lower_case = {name.lower(): name for name in row.fields}
    near = difflib.get_close_matches(key.lower(), by_lower_case, n=1)
    advice = (
        f"did you mean data.{setting}={by_lower_case[near[0]]}?" if near else f"set data.{setting}"
    )
    present = ", ".join(itertools.islice(row.fields, 20)) or "no field"
    return InputError(f"{row.place}: there is no '{key}' (the row has {present}); {advice}")


def _plain(value: Any) -> Any:
    """Converts a value whose type exists in Parquet but not in JSON, for json.dumps."""
    return float(value) if isinstance(value, Decimal) else str(value)


def as_text(answer: Any) -> str:
    if isinstance(answer, str):
        return answer
    if isinstance(answer, float | Decimal):
        # A number is written without an exponent, and without the ".0" that exporters add to a
        # column of whole numbers.
        return format(Decimal(str(answer)).normalize(), "f")
    return "" if answer is None else json.dumps(answer, ensure_ascii=False, default=_plain)


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))
    )


def _parts_of(message: Any) -> list[Any]:
    """Returns a message's content parts (OpenAI's format), or [] if its content is not a list."""
    parts = message.get("content") if isinstance(message, dict) else None
    return parts if isinstance(parts, list) else []


def _is_filled(cell: Any) -> bool:
    """Returns whether a cell is not empty. Any float counts as empty, since pandas writes NaN."""
    return bool(cell) and not isinstance(cell, float) and cell != "[]"


def _has_value(cell: Any) -> bool:
    """Returns whether a cell, or any value in its nested dicts, is not empty.

    A dict with keys may still be empty, because Parquet gives each row the keys of all rows, with
    None where the row has no value.
    """
    return any(map(_has_value, cell.values())) if isinstance(cell, dict) else _is_filled(cell)


def unpacked(cell: Any) -> Any:
    """Parses a cell that holds a list or a dict as text, which is how a CSV file stores them."""
    return nested(cell) if isinstance(cell, str) and cell.startswith(("[", "{")) else cell


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _with_plain_content(message: Any) -> Any:
    """Joins a message's content parts into one string, with IMAGE_MARK in place of each image."""
    if not isinstance(message, dict) or not isinstance(message.get("content"), list):
        return message
    texts = [
        IMAGE_MARK if _is_image(part) else part.get("text") if isinstance(part, dict) else None
        for part in _parts_of(message)
    ]
    is_text = all(isinstance(text, str) for text in texts)
    return {**message, "content": "".join(map(str, texts))} if is_text else message


def as_messages(cell: list[Any]) -> Messages | None:
    """Returns the messages with plain text as their content, or None if these are no messages."""
    if all(map(_is_message, cell)):
        return cell
    messages = list(map(_with_plain_content, cell))
    return messages if all(map(_is_message, messages)) else None


def _without_pixels(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_pixels(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_pixels, value))
    is_data = isinstance(value, bytes) or (
        isinstance(value, str) and value.startswith("data:image/")
    )
    return None if is_data else value


@functools.lru_cache(maxsize=256)
def _name_of_table(file: str) -> str:
    """Returns the file's stem, or the common name of the shards that `datasets` made of a table."""
    path = Path(file.removesuffix(".gz"))
    shard = _SHARD.fullmatch(path.stem)
    if not shard:
        return path.stem
    return path.parent.name if shard[1] == "data" else shard[1]


def _further_turns(fields: dict[str, Any]) -> str | None:
    """Returns the field that would make verl call tools or take more turns, if the row has one."""
    agent = fields.get("agent_name")
    if agent == _VERL_ONE_TURN:
        return None
    # In data that was not made for verl, `agent_name` may simply be the name of a person.
    if _is_filled(agent) and ("reward_model" in fields or agent == "tool_agent"):
        return f"agent_name {agent!r:.60}"
    for holder in (fields, fields.get("extra_info")):
        for key in _VERL_TURN_KEYS:
            if isinstance(holder, dict) and key in holder and _has_value(holder[key]):
                return key
    return None


def check_single_turn(row: Row) -> None:
    if found := _further_turns(row.fields):
        raise InputError(
            f"{row.place}: the row has verl's {found}, and the job has no `episode`; name the "
            f"tools there, or set its agent_name to {_VERL_ONE_TURN} to train on it as one turn"
        )


class Columns:
    """Columns reads a row's prompt, answer and images from the columns that the job names.

    `data` is the job's `data` section. `answer_needed` is "number", "any" or "none".
    """

    def __init__(self, data: dict[str, Any], answer_needed: str, reads_images: bool) -> None:
        self._prompt_key: str = data["prompt_key"]
        self._answer_key: str = data["answer_key"]
        self._image_key: str = data["image_key"]
        self._answer_needed = answer_needed
        self._reads_images = reads_images

    def images(self, row: Row) -> list[Any]:
        """Returns the row's undecoded images, from the image column or else from the prompt."""
        found = lookup(row.fields, self._image_key)
        if not _is_filled(found) and self._reads_images and self._image_key == _USUAL_IMAGES:
            found = lookup(row.fields, _TRL_IMAGE)
        if self._reads_images:
            found = unpacked(found)
        if _is_filled(found):
            return found if isinstance(found, list) else [found]
        return [part for part in self._prompt_parts(row) if _is_image(part)]

    def marks_image(self, row: Row) -> bool:
        prompt = self.prompt(row)
        texts = [prompt] if isinstance(prompt, str) else [m.get("content") or "" for m in prompt]
        return any(IMAGE_MARK in text for text in texts)

    def explain_unread_image(self, row: Row) -> str | None:
        """Returns a warning if the row has an `image` column, which a text-only model ignores."""
        if not _is_filled(lookup(row.fields, _TRL_IMAGE)):
            return None
        return f"the model reads only text, and not the column '{_TRL_IMAGE}'"

    def explain_lack_of_images(self, row: Row, marked: Row | None, trains: bool) -> str:
        """Returns a warning for data in which no row has an image.

        `marked` is a row whose prompt has an image placeholder, if there is one. For training data,
        this raises InputError instead if there is such a row or if the user set data.image_key.
        """
        usual = self._image_key == _USUAL_IMAGES
        if trains and (marked is not None or not usual):
            raise missing(marked or row, self._image_key, "image_key")
        keys = f"'{_USUAL_IMAGES}' or '{_TRL_IMAGE}'" if usual else f"'{self._image_key}'"
        if trains:
            return f"no row has an image in {keys}; set data.image_key"
        return f"no validation row has an image in {keys}"

    def all_but_pixels(self, row: Row) -> str:
        """Returns the row as JSON without its images' bytes, for use in the data's checksum."""
        fields = _without_pixels(self._with_images_unpacked(row))
        return json.dumps(fields, sort_keys=True, default=_plain)

    def _with_images_unpacked(self, row: Row) -> dict[str, Any]:
        holders = {_spelling_in(row.fields, key) for key in (self._image_key, _TRL_IMAGE)}
        return {key: unpacked(cell) if key in holders else cell for key, cell in row.fields.items()}

    def _prompt_parts(self, row: Row) -> list[Any]:
        prompt = lookup(row.fields, self._prompt_key)
        return [p for m in prompt for p in _parts_of(m)] if isinstance(prompt, list) else []

    def _has_video(self, row: Row) -> bool:
        kinds = [part.get("type") for part in self._prompt_parts(row) if isinstance(part, dict)]
        return "video" in kinds or _is_filled(row.fields.get(_VERL_VIDEOS))

    def prompt(self, row: Row) -> str | Messages:
        prompt = lookup(row.fields, self._prompt_key)
        if prompt in (None, "", []):
            raise missing(row, self._prompt_key, "prompt_key")
        if not self._reads_images and self.images(row):
            raise InputError(f"{row.place}: the row has images, and the model reads only text")
        if self._reads_images and self._has_video(row):
            raise InputError(f"{row.place}: the row has a video, and only images are supported")
        if isinstance(prompt, str):
            return prompt
        if isinstance(prompt, list) and (messages := as_messages(prompt)):
            return messages
        raise InputError(
            f"{row.place}: '{self._prompt_key}' must be text, or a list of messages that each "
            "have a 'role' and text as their 'content'"
        )

    def _find_answer(self, row: Row) -> tuple[str, Any]:
        """Returns the key that holds the row's answer, and its value."""
        key = self._answer_key
        # verl's ground truth is preferred, because its data often has a worked solution in
        # `answer`.
        if key == _USUAL_ANSWER and (answer := lookup(row.fields, VERL_ANSWER)) is not None:
            return VERL_ANSWER, answer
        return key, lookup(row.fields, key)

    def _answer_as_written(self, row: Row) -> str | None:
        """Returns the answer as text, if it is a CSV cell that was read as a number."""
        key, answer = self._find_answer(row)
        is_cell = not row.typed and _spelling_in(row.fields, key) in row.fields
        return f"{Decimal(str(answer)):f}" if is_cell and isinstance(answer, int | float) else None

    def answer(self, row: Row) -> Any:
        key, answer = self._find_answer(row)
        # pandas writes NaN for an empty cell.
        empty = answer in (None, "") or (isinstance(answer, float) and math.isnan(answer))
        if empty and self._answer_needed != "none":
            raise missing(row, key, "answer_key")
        if self._answer_needed == "number":
            final = as_text(answer).rpartition("####")[2]
            if len(_NUMBER.findall(final)) != 1:
                raise InputError(
                    f"{row.place}: the gsm8k reward needs one number in '{key}', "
                    f"or after its ####; it has {final.strip()[:60]!r}"
                )
        return answer

    def check_answer_key(self, row: Row) -> None:
        """Raises InputError if the user set data.answer_key, since the key must then be misspelt.

        Call this only if no row of the data has an answer.
        """
        if self._answer_key != _USUAL_ANSWER:
            raise missing(row, self._answer_key, "answer_key")

    def check_reward_columns(
        self, names: Iterable[str], needed: dict[str, str], split: str
    ) -> None:
        """Raises InputError if the data lacks a column that a reward needs.

        `names` are the data's columns. `needed` maps each needed column to a reward that needs it.
        """
        offered = [name for name in names if name.strip().lower() != self._prompt_key.lower()]
        for column, reward in needed.items():
            if column.lower() not in (name.strip().lower() for name in offered):
                raise InputError(
                    f"{reward} wants a column '{column}', and {split} has "
                    + (", ".join(offered[:20]) or "only prompts")
                )

    def source(self, row: Row) -> Any:
        source = lookup(row.fields, "data_source")
        return _name_of_table(row.file) if source is None else source

    def context(self, row: Row, all_names: Iterable[str], truncated: str | Messages | None) -> str:
        """Returns the JSON from which reward_arguments.py builds a reward's arguments for `row`.

        As in a TRL dataset, a column that only other rows have is None. If the prompt was too long,
        `truncated` is what the policy read of it, which is also what a reward model reads.
        """
        fields = self._with_images_unpacked(row) if self._reads_images else row.fields
        prompt, answer, source, extra = (
            _spelling_in(fields, key)
            for key in (self._prompt_key, self._answer_key, "data_source", "extra_info")
        )
        others = {key: v for key, v in fields.items() if key not in (prompt, answer, source)}
        columns = {name: lookup(fields, name) for name in all_names if name != prompt}
        extra_info = fields.get(extra, others)
        if isinstance(extra_info, dict | None):
            extra_info = {**_VERL_EXTRAS, **(extra_info or {})}
        context = {
            "data_source": self.source(row),
            "ground_truth": self.answer(row),
            "answer_as_written": self._answer_as_written(row),
            "extra_info": extra_info,
            "prompt": self.prompt(row),
            "columns": columns,
        }
        if truncated is not None:
            context["truncated_prompt"] = truncated
        return json.dumps(
            _without_pixels(context) if self._reads_images else context, default=_plain
        )
