"""Rows from Parquet."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rankherd.channel import InputError
from rankherd.text_files import Row

_BYTES_AT_ONCE = 32 << 20


def _values(array: Any) -> list[Any]:
    """As to_pylist gives them, which is several times slower where they are nested."""
    values: list[Any]
    if pyarrow.types.is_struct(array.type) and array.type.num_fields:
        names = array.type.names
        rows = zip(*map(_values, array.flatten()), strict=True)
        values = [dict(zip(names, cells, strict=False)) for cells in rows]
    elif pyarrow.types.is_list(array.type) or pyarrow.types.is_large_list(array.type):
        items = _values(array.values)
        values = [items[start:end] for start, end in itertools.pairwise(array.offsets.to_pylist())]
    else:
        return list(array.to_pylist(maps_as_pydicts="lossy"))
    if not array.null_count:
        return values
    return [value if scalar.is_valid else None for value, scalar in zip(values, array, strict=True)]


def _rows_at_once(metadata: Any) -> int:
    """Fewer where they are large, as with images."""
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    return int(min(1024, 1 + _BYTES_AT_ONCE * metadata.num_rows // max(1, size)))


def read_parquet(path: Path) -> Iterator[Row]:
    file, count = str(path), 0
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
            for batch in table.iter_batches(
                batch_size=_rows_at_once(table.metadata), use_threads=False
            ):
                for fields in _values(batch.to_struct_array()):
                    yield Row(fields, file, 0, count)
                    count += 1
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise InputError(f"{path}: not valid Parquet, from row {count} on: {error}") from error
