"""This module reads rows from JSONL, from a JSON array, or from a JSON object around a table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rankherd._data.text_files import MAX_ROW_CHARACTERS, Row, check_unicode, open_text, read_lines
from rankherd._hosts.channel import InputError

_DECODER = json.JSONDecoder()
_VISIBLE = re.compile(r"[^\s\ufeff]")
_CHUNK = 1 << 20


def _checked(row: Row, source: str) -> Row:
    if not isinstance(row.fields, dict):
        raise InputError(f"{row.place}: each row must be one JSON object, with named fields")
    if "\\ud" in source or "\\uD" in source:
        check_unicode(json.dumps(row.fields, ensure_ascii=False), row.place)
    return row


def read_jsonl(path: Path) -> Iterator[Row]:
    file = str(path)
    for number, line in enumerate(read_lines(path), start=1):
        if not (text := line.strip()):
            continue
        try:
            fields = _DECODER.decode(text)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{file}:{number}: not valid JSON at column {error.colno}: {error.msg}; "
                "each line must hold one whole JSON object"
            ) from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{file}:{number}: a value is too long, or nested too deep") from error
        yield _checked(Row(fields, file, number), text)


class _Scanner:
    """A _Scanner parses JSON values from a file one by one, holding only part of it in memory."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file = file
        self._name = name
        self._text = ""
        self._at = 0
        self._lines_before = 0

    def peek(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the file."""
        while not (found := _VISIBLE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_on():
                return ""
        self._at = found.start()
        return found[0]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def row(self, position: int) -> Row:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                if len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise self.error(
                        f"no whole value within {MAX_ROW_CHARACTERS} characters ({error.msg}); "
                        "save a large table as JSONL, or as an array of rows"
                    ) from error
                if not self._read_on():
                    self._at = error.pos
                    raise self.error(f"not valid JSON: {error.msg}") from error
            except (RecursionError, ValueError) as error:
                raise self.error("a value is too long, or nested too deep") from error
        source, self._at = self._text[self._at : end], end
        row = Row(value, self._name, position=position)
        if not source.isascii():
            check_unicode(source, row.place)
        return _checked(row, source)

    def error(self, cause: str) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, self._at) + 1
        return InputError(f"{self._name}:{line}: {cause}")

    def _read_on(self) -> bool:
        if more := self._file.read(_CHUNK):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def _rows_of_pandas(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the rows of pandas' to_json() with orient "split" or "index", or [] otherwise."""
    names, table = fields.get("columns"), fields.get("data")
    if isinstance(names, list) and isinstance(table, list):
        is_whole = all(isinstance(cells, list) and len(cells) == len(names) for cells in table)
        return [dict(zip(map(str, names), c, strict=True)) for c in table] if is_whole else []
    rows = list(fields.values())
    return rows if _is_records(rows) else []


def _is_chat(records: list[dict[str, Any]]) -> bool:
    return all(
        {"role", "content"} <= one.keys() or {"from", "value"} <= one.keys() for one in records
    )


def _rows_inside(only: Row, prompt_key: str) -> list[dict[str, Any]]:
    """Returns the rows of a file that consists of a single JSON object.

    The object may be one row, a table stored by columns, or a wrapper around a list of rows.
    """
    fields = only.fields
    prompt = next((v for key, v in fields.items() if key.lower() == prompt_key.lower()), None)
    if prompt is None:
        tables = [value for value in fields.values() if _is_records(value) and not _is_chat(value)]
        return tables[0] if len(tables) == 1 else _rows_of_pandas(fields) or [fields]
    if _is_records(prompt) or not all(isinstance(c, list | dict) for c in fields.values()):
        return [fields]
    columns = [list(c.values()) if isinstance(c, dict) else c for c in fields.values()]
    if len(set(map(len, columns))) > 1:
        raise InputError(f"{only.file}: its columns differ in length")
    return [dict(zip(fields, cells, strict=True)) for cells in zip(*columns, strict=True)]


def read_json(path: Path, prompt_key: str) -> Iterator[Row]:
    with open_text(path) as file:
        scanner = _Scanner(file, str(path))
        count = 0
        while scanner.peek():
            if scanner.skip("["):
                while not scanner.skip("]"):
                    yield scanner.row(count)
                    count += 1
                    if not scanner.skip(",") and scanner.peek() != "]":
                        raise scanner.error("not valid JSON: a ',' or ']' must follow each row")
                continue
            row = scanner.row(count)
            is_only = count == 0 and not scanner.peek()
            for fields in _rows_inside(row, prompt_key) if is_only else [row.fields]:
                yield Row(fields, row.file, position=count)
                count += 1
