"""Reads the rows of a JSONL file, as editors and exporters really save it."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rankherd.channel import InputError

MAX_LINE_CHARACTERS = 16 << 20


class Row(NamedTuple):
    place: str
    """FILE:LINE."""
    fields: dict[str, Any]


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PAR1" or path.suffix.lower() in (".csv", ".tsv"):
        raise InputError(f"{path}: only JSONL can be read; convert it to one JSON object a line")
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"


def _parse_line(line: str, place: str) -> dict[str, Any]:
    try:
        line.encode()
        fields = json.loads(line)
        if "\\ud" in line or "\\uD" in line:
            json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: this is not valid Unicode; save the file as UTF-8") from error
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}: not valid JSON at column {error.colno}: {error.msg}; "
            "each line must hold one whole JSON object"
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{place}: a value is too long, or nested too deep") from error
    if not isinstance(fields, dict):
        raise InputError(f"{place}: each line must hold one JSON object, with named fields")
    return fields


def read_rows(path: Path) -> Iterator[Row]:
    """Passes over byte-order marks and blank lines, and takes any line ending."""
    try:
        # Bytes that do not decode become surrogates, which are then reported with their line.
        with path.open(encoding=_encoding_of(path), errors="surrogateescape") as file:
            lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, start=1):
                place = f"{path}:{number}"
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(f"{place}: the line has over {MAX_LINE_CHARACTERS} characters")
                # Files that were joined have a mark at each seam.
                if text := line.lstrip("\ufeff").strip():
                    yield Row(place, _parse_line(text, place))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{path}: {error}; save the file as UTF-8") from error
