"""Parquet, as input."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..plan import Chunk, even_chunks
from .table import Block, Column, File


class ParquetTable:
    def __init__(self, file: File, _: object) -> None:
        self.dialect: dict[str, Any] = {}
        # With a buffer size, a row group is streamed rather than read whole.
        self._file = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        schema, metadata = self._file.schema_arrow, self._file.metadata
        self.names = [name for name in schema.names if not name.startswith("__index_level_")]
        self._groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self._starts = list(accumulate((group.num_rows for group in self._groups), initial=0))
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._rest: pa.RecordBatch | None = None
        self._next_row = -1

    def chunks(self) -> list[Chunk]:
        # Encoded pages can be far smaller than their values, which take about 8 bytes each.
        values = sum(g.column(i).num_values for g in self._groups for i in range(g.num_columns))
        size = max(8 * values, sum(group.total_byte_size for group in self._groups))
        return even_chunks(self._starts[-1], size / max(self._starts[-1], 1))

    def read(self, chunk: Chunk, dtypes: Mapping[str, str], key: str | None) -> Block:
        group = max(i for i, start in enumerate(self._starts[:-1]) if start <= chunk.first_row)
        if not self._starts[group] <= self._next_row <= chunk.first_row:
            self._batches = self._file.iter_batches(
                batch_size=min(chunk.rows, 8192),
                row_groups=range(group, len(self._groups)),
                columns=list({*dtypes, *filter(None, [key])}),
                use_threads=False,
            )
            self._next_row, self._rest = self._starts[group], None
        for _ in self._take(chunk.first_row - self._next_row):
            pass
        table = pa.Table.from_batches(list(self._take(chunk.rows)))
        columns = {name: _column(table[name].combine_chunks()) for name in dtypes}
        return Block(columns, _plain(table[key].combine_chunks()) if key else None)

    def _take(self, rows: int) -> Iterator[pa.RecordBatch]:
        while rows:
            batch = self._rest or next(self._batches)
            taken, self._rest = batch.slice(0, rows), batch.slice(min(rows, len(batch)))
            rows -= len(taken)
            self._next_row += len(taken)
            yield taken


def _plain(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _column(array: pa.Array) -> Column:
    """One array if the values are numbers in even lists, with no null. Else row by row."""
    array = flat = _plain(array)
    shape = [len(array)]
    while hasattr(flat, "flatten") and pa.types.is_nested(flat.type) and not flat.null_count:
        lengths = [] if pa.types.is_struct(flat.type) else pc.unique(pc.list_value_length(flat))
        if len(lengths) != 1:
            break
        shape.append(lengths[0].as_py())
        flat = flat.flatten()
    if pa.types.is_decimal(flat.type):
        flat = flat.cast(pa.float64() if flat.type.scale else pa.int64())
    if flat.null_count or not pa.types.is_primitive(flat.type):
        return list(array.to_pylist())
    return np.reshape(flat.to_numpy(zero_copy_only=False), shape)
