"""JSON Lines and TFRecord: one record after another."""

import json
import struct
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from tensorq_broker.errors import Malformed
from tensorq_broker.wire import json_codec
from tensorq_broker.wire.codec import MAX_REQUEST_BYTES

from ..plan import Chunk, chunks_of_records
from .table import Block, Column, File, matching
from .text import read_lines


class JsonLinesTable:
    """The columns are the first valid line's fields. A line that is no object is column `value`."""

    def __init__(self, file: File, _: object) -> None:
        self.dialect: dict[str, Any] = {}
        self._file = file
        heads = (_parse(line) for line, _, _ in islice(self._lines(0), 100))
        first = next((fields for fields in heads if isinstance(fields, dict)), None)
        if first is None:
            raise Malformed("it does not begin with lines of JSON, one record on each")
        self.names = list(first)

    def chunks(self) -> list[Chunk]:
        return chunks_of_records((start, end) for _, start, end in self._lines(0))

    def read(self, chunk: Chunk, dtypes: Mapping[str, str], key: str | None) -> Block:
        records = [_parse(line) for line, _, _ in islice(self._lines(chunk.offset), chunk.rows)]
        errors = {place: record for place, record in enumerate(records) if isinstance(record, str)}
        columns: dict[str, Column] = {n: [_field(record, n) for record in records] for n in dtypes}
        keys = pa.array([_as_text(_field(r, key)) for r in records], pa.string()) if key else None
        return Block(columns, keys, errors)

    def _lines(self, offset: int) -> Iterator[tuple[str, int, int]]:
        return (line for line in read_lines(self._file, offset) if line[0].strip())


def _parse(line: str) -> dict[str, Any] | str:
    try:
        record = json_codec.parse(line)
    except Malformed as error:
        return str(error)
    return record if isinstance(record, dict) else {"value": record}


def _field(record: dict[str, Any] | str, name: str) -> Any:
    if isinstance(record, str):
        return None
    if name in record:
        return record[name]
    found = matching(name, list(record))
    return record[found[0]] if len(found) == 1 else None


def _as_text(value: object) -> str | None:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return None if value is None else json.dumps(value, default=repr)


class TfRecordTable:
    """One column, `record`, of bytes. Checksums are not verified."""

    names = ("record",)

    def __init__(self, file: File, _: object) -> None:
        self.dialect: dict[str, Any] = {}
        self._file = file

    def chunks(self) -> list[Chunk]:
        return chunks_of_records((start, end) for _, start, end in self._records(0))

    def read(self, chunk: Chunk, dtypes: Mapping[str, str], key: str | None) -> Block:
        records = [data for data, _, _ in islice(self._records(chunk.offset), chunk.rows)]
        return Block({"record": np.array(records, object)}, pa.array(records) if key else None)

    def _records(self, offset: int) -> Iterator[tuple[bytes, int, int]]:
        self._file.seek(offset)
        while head := self._file.read(12):  # The length, and its checksum.
            (length,) = struct.unpack_from("<Q", head.ljust(8, b"\xff"))
            body = self._file.read(length + 4) if length <= MAX_REQUEST_BYTES else b""
            if len(body) != length + 4:
                raise Malformed(f"it is no TFRecord file, or is damaged at byte {offset:,}")
            yield body[:length], offset, offset + length + 16
            offset += length + 16
