"""Parquet tables: ranges of rows, and columns as numbers whatever type they were stored in."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cotrain import limits
from cotrain.errors import DataFault
from cotrain.storage.base import RESTORE, File

Result = TypeVar("Result")

_BATCH_ROWS = 1024


def with_table(file: File, use: Callable[[pq.ParquetFile], Result]) -> Result:
    def read(content: io.RawIOBase) -> Result:
        # A buffered read keeps a huge row group out of memory.
        return use(pq.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True))

    return file.read_with(read, OSError, pa.ArrowException, UnicodeDecodeError)


def read_columns(file: File, wanted: Callable[[str], bool]) -> pa.Table:
    """All rows of the columns that `wanted` accepts."""

    def read(parquet: pq.ParquetFile) -> pa.Table:
        if parquet.metadata.num_rows > limits.EPISODE_ROWS:
            raise DataFault(
                f"its rows are past the limit of {limits.EPISODE_ROWS:,} for a table.", "Split it.", file=file
            )
        table = parquet.read([name for name in parquet.schema_arrow.names if wanted(name)], use_threads=False)
        table.validate(full=True)
        if table.num_rows != parquet.metadata.num_rows or len(set(table.column_names)) < table.num_columns:
            raise DataFault("its rows or columns disagree with its own footer.", RESTORE, file=file)
        return table

    return with_table(file, read)


def row_batches(
    parquet: pq.ParquetFile, columns: Sequence[str], start: int, stop: int, size: int
) -> Iterator[pa.RecordBatch]:
    """Rows start to stop, touching only the row groups that hold them."""
    ends = np.cumsum([0] + [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)])
    groups = np.flatnonzero((ends[1:] > start) & (ends[:-1] < stop)).tolist()
    if not groups:
        return
    row = int(ends[groups[0]])
    for batch in parquet.iter_batches(size, groups, list(columns), use_threads=False):
        if row + len(batch) > start:
            yield batch.slice(max(start - row, 0), stop - max(start, row))
        row += len(batch)
        if row >= stop:
            return


def read_rows(file: File, columns: Sequence[str], start: int, stop: int) -> pa.Table:
    batches = with_table(file, lambda parquet: list(row_batches(parquet, columns, start, stop, _BATCH_ROWS)))
    if sum(map(len, batches)) != stop - start:
        raise DataFault(f"has no rows {start} to {stop}, though it had at set-up.", RESTORE, file=file)
    return pa.Table.from_batches(batches)


def column_of(table: pa.Table | pa.RecordBatch, name: str, file: File) -> pa.Array:
    if name not in table.column_names:
        raise DataFault(f"has no column {name!r}, though other tables of the dataset do.", RESTORE, file=file)
    column = table[name]
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # which would copy even one


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def leaf_type(kind: pa.DataType) -> pa.DataType:
    """The type inside any lists, dictionaries and extension types."""
    if isinstance(kind, pa.BaseExtensionType):
        return leaf_type(kind.storage_type)
    return leaf_type(kind.value_type) if is_list(kind) or pa.types.is_dictionary(kind) else kind


def is_numeric(kind: pa.DataType) -> bool:
    leaf = leaf_type(kind)
    return bool(pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or pa.types.is_boolean(leaf))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(leaf_type(kind)) or pa.types.is_large_string(leaf_type(kind)))


def numbers_of(table: pa.Table, name: str, file: File, width: int | None = None) -> np.ndarray:
    """float64 [rows, width], with nested lists flattened and NaN for null."""
    column = column_of(table, name, file)
    if not is_numeric(column.type):
        raise DataFault(f"column {name!r} holds {column.type}, not numbers.", RESTORE, file=file)
    values = _flattened(column)
    if values is None or (values.size and width is not None and values.shape[1] != width):
        expected = "the same number of" if width is None else width
        raise DataFault(f"not every row of column {name!r} holds {expected} values.", RESTORE, file=file)
    return values if values.size or width is None else np.full((len(values), width), np.nan)


def _flattened(column: pa.Array) -> np.ndarray | None:
    """None when rows differ in length."""
    if isinstance(column.type, pa.BaseExtensionType):
        return _flattened(column.storage)
    if not is_list(column.type):
        with np.errstate(invalid="ignore"):  # signalling NaNs
            return column.to_numpy(zero_copy_only=False).astype(np.float64)[:, None]
    present = column.drop_null() if column.null_count else column
    if not pa.types.is_fixed_size_list(column.type) and len(np.unique(np.diff(present.offsets.to_numpy()))) > 1:
        return None
    if (inner := _flattened(present.flatten())) is None:
        return None
    values = inner.reshape(len(present), inner.size // max(len(present), 1))
    if not column.null_count:
        return values
    filled = np.full((len(column), values.shape[1]), np.nan)
    filled[column.is_valid().to_numpy(zero_copy_only=False)] = values
    return filled
