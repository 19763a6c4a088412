"""This module detects the format of a data file, and reads its rows one at a time."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from rankherd._data.csv_rows import read_csv
from rankherd._data.json_rows import read_json, read_jsonl
from rankherd._data.text_files import Row, open_text
from rankherd._hosts.channel import InputError

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_ARROW_FILE = b"ARROW1\0\0"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_NOT_READ = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def _reader_of(path: Path, prompt_key: str, parse_numbers: bool) -> Iterator[Row]:
    with path.open("rb") as file:
        start = file.read(64)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} only points to its data; fetch that with `git lfs pull`")
    if what := _NOT_READ.get(start[:4]):
        raise InputError(f"{path} is {what}; save it as Parquet, JSONL, JSON, CSV or TSV")
    if start[:4] == b"PAR1" or suffix == ".parquet":
        # pyarrow is imported late because it loads slowly and the text formats do not need it.
        from rankherd._data.arrow_rows import read_parquet

        return read_parquet(path)
    if start.startswith((_ARROW_FILE, _ARROW_STREAM)):
        from rankherd._data.arrow_rows import read_arrow

        return read_arrow(path, is_stream=start.startswith(_ARROW_STREAM))
    if suffix in _DELIMITERS:
        return read_csv(path, prompt_key, _DELIMITERS[suffix], parse_numbers)
    with open_text(path) as text:
        is_array = text.read(4096).lstrip().startswith("[")
    return read_json(path, prompt_key) if is_array or suffix == ".json" else read_jsonl(path)


def read_rows(path: Path, prompt_key: str, parse_numbers: bool = True) -> Iterator[Row]:
    """Yields the file's rows. `prompt_key` helps to find a CSV header or a table inside JSON.

    Without `parse_numbers`, a CSV column of numbers stays text, exactly as it was written.
    """
    try:
        yield from _reader_of(path, prompt_key, parse_numbers)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from error
    except UnicodeError as error:
        raise InputError(f"{path}: {error}; save the file as UTF-8") from error
