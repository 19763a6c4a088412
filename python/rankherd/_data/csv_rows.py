"""This module reads rows from CSV and TSV files, as spreadsheets and pandas save them."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rankherd._data.text_files import MAX_ROW_CHARACTERS, Row, read_lines
from rankherd._hosts.channel import InputError

_HEADER_WITHIN_LINES = 50
_ROWS_TO_FIT = 20
# This pattern matches only numbers that print back as they were written, so that "007" and "1.50"
# stay text.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(?:\.(?:0|[0-9]{0,14}[1-9]))?")
# This pattern matches a quoted string or a closing brace in a Python literal. Its second group is
# the whitespace before the next item, if no comma separates the two.
_ITEM_END = re.compile(
    r"""('[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?|\})(\s+(?=['"{]))?"""
)
_NESTED_COLUMNS = ("reward_model", "extra_info")


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    spaced: bool
    """Whether a space follows each delimiter."""


def _fits_its_rows(path: Path, header: _Header) -> bool:
    lines = itertools.islice(read_lines(path), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced)
    try:
        widths = [len(cells) for cells in itertools.islice(filter(None, reader), _ROWS_TO_FIT)]
    except csv.Error:
        return False
    return 2 * widths.count(len(header.names)) > len(widths)


def _find_header(path: Path, prompt_key: str, usual: str) -> _Header | None:
    """Finds the header line and the delimiter among the first lines of the file.

    A title above the header or a row below it may also contain the prompt column's name, so the
    candidates are ranked, first by whether the rows that follow have the same number of cells.
    """
    wanted = {prompt_key.lower(), prompt_key.lower().partition(".")[0]}
    headers = []
    for number, line in enumerate(itertools.islice(read_lines(path), _HEADER_WITHIN_LINES), 1):
        for delimiter in dict.fromkeys(usual + ",;\t|" if line.strip() else ""):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip() for cell in cells]
            headers.append(_Header(number, delimiter, names, f"{delimiter} " in line))

    def merit(header: _Header) -> tuple[bool, bool, int, int]:
        width = sum(map(bool, header.names))
        return _fits_its_rows(path, header), width > 1, -header.line, width

    if naming := [h for h in headers if wanted.intersection(map(str.lower, h.names))]:
        return max(naming, key=merit)
    return max(headers, key=lambda h: (-h.line, len(h.names)), default=None)


def _records(path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yields each record's first line number and cells, skipping blanks and repeated headers."""
    lines = itertools.islice(read_lines(path), header.line, None)
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    line = header.line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(header.names) :])):
                raise InputError(
                    f"{path}:{line}: the row has {len(cells)} cells, and the header "
                    f"{len(header.names)}; put quotes around text that has {header.delimiter!r}"
                )
            if any(map(str.strip, cells)) and cells != header.names:
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: {error}; a cell that starts with a quote must end with one, "
            "and have those inside it doubled"
        ) from error


def _numeric_columns(path: Path, header: _Header, prompt_key: str) -> set[int]:
    columns = {i for i, name in enumerate(header.names) if name.lower() != prompt_key.lower()}
    for _, cells in _records(path, header):
        columns -= {
            i
            for i in columns
            if i < len(cells) and (cell := cells[i].strip()) and not _NUMBER.fullmatch(cell)
        }
        if not columns:
            break
    return columns


def nested(cell: str) -> Any:
    """Parses `cell` as JSON or as a Python literal. If it is neither, it is returned as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy prints an array without commas between its items, so the commas are added here.
    with_commas = _ITEM_END.sub(lambda found: found[1] + ("," if found[2] else ""), cell)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(with_commas)
    return cell


def _value_of(cell: str, name: str, is_number: bool) -> Any:
    if not cell or cell.isspace():
        return None
    if is_number:
        return float(cell) if "." in cell else int(cell)
    is_messages = cell[0] == "[" and "role" in cell and "content" in cell
    if is_messages or (cell[0] == "{" and name.lower() in _NESTED_COLUMNS):
        return nested(cell)
    return cell


def read_csv(
    path: Path, prompt_key: str, usual_delimiter: str, parse_numbers: bool
) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    header = _find_header(path, prompt_key, usual_delimiter)
    if header is None:
        return
    named = [(i, name) for i, name in enumerate(header.names) if name]
    if twice := [name for i, name in named if header.names.index(name) != i]:
        raise InputError(f"{path}:{header.line}: two columns are named '{twice[0]}'")
    numeric = _numeric_columns(path, header, prompt_key) if parse_numbers else set()
    file = str(path)
    for line, cells in _records(path, header):
        cells += [""] * (len(header.names) - len(cells))
        fields = {name: _value_of(cells[i], name, i in numeric) for i, name in named}
        yield Row(fields, file, line, typed=False)
