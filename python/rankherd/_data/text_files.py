"""This module opens data files as text, and defines Row, which records where a row came from."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from rankherd._hosts.channel import InputError

MAX_ROW_CHARACTERS = 16 << 20


class Row(NamedTuple):
    fields: dict[str, Any]
    file: str
    line: int = 0
    """The row's line number, counting from 1, or 0 in a format whose rows are not lines."""
    position: int = 0
    typed: bool = True
    """This is False for CSV, where a cell that was read as a number may be meant as text."""
    has_schema: bool = False
    """Whether the file's format gives every nested value the keys of all rows."""

    @property
    def place(self) -> str:
        if self.line:
            return f"{self.file}:{self.line}"
        return f"{self.file}, row {self.position} (from 0)"


def open_text(path: Path) -> IO[str]:
    """Opens a file that may be gzipped, in UTF-8, UTF-16 or UTF-32, with any line ending.

    Bytes that cannot be decoded become surrogates, which check_unicode() then reports.
    """
    with path.open("rb") as raw:
        opener: Any = gzip.open if raw.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    text: IO[str] = opener(path, "rt", encoding=encoding, errors="surrogateescape")
    return text


def check_unicode(text: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: this is not valid Unicode; save the file as UTF-8") from error


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
        for number, line in enumerate(lines, start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{path}:{number}: the line has over {MAX_ROW_CHARACTERS} characters"
                )
            if not line.isascii():
                check_unicode(line, f"{path}:{number}")
            # Files that were concatenated may have a byte order mark at the start of each part.
            yield line.lstrip("\ufeff")
