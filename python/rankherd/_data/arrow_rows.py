"""This module reads Parquet and Arrow files, and gives the same values as `datasets` does."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from rankherd._data.text_files import Row
from rankherd._hosts.channel import InputError

_BYTES_AT_ONCE = 32 << 20


def _values(array: Any) -> list[Any]:
    """Returns `array` as a list. It is faster than to_pylist() if nested, and decodes JSON."""
    values: list[Any]
    if isinstance(array.type, pyarrow.JsonType):
        # `datasets` stores a column of mixed types, or of uneven keys, as JSON text.
        return [None if text is None else json.loads(text) for text in array.to_pylist()]
    if pyarrow.types.is_struct(array.type) and array.type.num_fields:
        names = array.type.names
        rows = zip(*map(_values, array.flatten()), strict=True)
        values = [dict(zip(names, cells, strict=False)) for cells in rows]
    elif pyarrow.types.is_list(array.type) or pyarrow.types.is_large_list(array.type):
        offsets = array.offsets.to_pylist()
        first = offsets[0]
        items = _values(array.values[first : offsets[-1]])
        values = [items[start - first : end - first] for start, end in itertools.pairwise(offsets)]
    elif pyarrow.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        items = _values(array.values.slice(array.offset * size, len(array) * size))
        values = [items[i * size : (i + 1) * size] for i in range(len(array))]
    else:
        return list(array.to_pylist(maps_as_pydicts="lossy"))
    if not array.null_count:
        return values
    return [value if scalar.is_valid else None for value, scalar in zip(values, array, strict=True)]


def _rows_at_once(rows: int, size: int) -> int:
    """Returns how many rows to convert in one batch, given that `rows` rows take `size` bytes.

    Large rows, such as those with images, are converted a few at a time to limit memory use.
    """
    return min(1024, 1 + _BYTES_AT_ONCE * rows // max(1, size))


def _parquet_batches(path: Path) -> Iterator[Any]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
        groups = map(table.metadata.row_group, range(table.metadata.num_row_groups))
        count = _rows_at_once(table.metadata.num_rows, sum(g.total_byte_size for g in groups))
        yield from table.iter_batches(batch_size=count, use_threads=False)


def _arrow_batches(path: Path, is_stream: bool) -> Iterator[Any]:
    with pyarrow.OSFile(str(path)) as file:
        if is_stream:
            batches = pyarrow.ipc.open_stream(file)
        else:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            batch.validate(full=True)
            count = _rows_at_once(len(batch), batch.nbytes)
            yield from (batch.slice(first, count) for first in range(0, len(batch), count))


def _rows(path: Path, batches: Iterator[Any], format_name: str) -> Iterator[Row]:
    file, count = str(path), 0
    try:
        for batch in batches:
            for fields in _values(batch.to_struct_array()):
                yield Row(fields, file, 0, count, has_schema=True)
                count += 1
    except (pyarrow.ArrowException, ValueError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{path}: not valid {format_name}, from row {count} on: {error}"
        ) from error


def read_parquet(path: Path) -> Iterator[Row]:
    return _rows(path, _parquet_batches(path), "Parquet")


def read_arrow(path: Path, is_stream: bool) -> Iterator[Row]:
    """Reads Arrow's stream format (from `save_to_disk`) or its file format (Feather)."""
    return _rows(path, _arrow_batches(path, is_stream), "Arrow")
