"""JSON Lines. The fields of the objects are the columns; any other line is the column `value`."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from itertools import islice, takewhile
from typing import Any

import pyarrow as pa

from tensorq_broker.errors import Malformed
from tensorq_broker.wire import json_codec

from ..._tables.frames import record_names
from ..._tables.names import field_of, matching
from ..plan import Chunk
from .reader import Block, Cursor, Fed, File, Hints, Known, Piece, Reader, pieces_of
from .text import Line, read_lines

_SAMPLE_LINES, _SAMPLE_BYTES = 1000, 2**22


class JsonLinesReader(Reader):
    def __init__(self, file: File, known: Known, ending: str) -> None:
        self._file, self._cursor = file, Cursor(self._lines)
        head = takewhile(lambda line: line.start < _SAMPLE_BYTES, self._lines(0))
        lines = [line.text for line in islice(head, _SAMPLE_LINES)]
        parsed = [_parse(line) for line in lines]
        sample = [record for record in parsed if isinstance(record, dict)]
        # Some lines of a JSON document that is laid out for reading are valid by themselves.
        is_document = (
            bool(lines)
            and isinstance(parsed[0], str)
            and (ending == ".json" or lines[0].strip() in ("[", "{"))
        )
        if is_document or (ending == ".json" and len(parsed) == 1 and _is_list_of_rows(parsed[0])):
            raise Malformed(
                "it is one JSON document; save it with one record on each line, as "
                "DataFrame.to_json(orient='records', lines=True) or `jq -c '.[]'` does"
            )
        if not sample:
            raise Malformed("it does not begin with lines of JSON, one record on each")
        self._first = list(sample[0])
        later = [name for name in record_names(sample) if not matching(name, self._first)]
        self.names = [*self._first, *later, *_nested_names(sample)]
        if isinstance(known, Hints):
            # The fields that most lines have, in the order of the first line that has them all.
            counts = Counter(name for record in sample for name in record)
            usual = {name for name in counts if 2 * counts[name] >= len(sample)}
            fullest = max(sample, key=lambda record: len(usual & record.keys()))
            self.in_order = [n for n in fullest if n in usual or fullest is sample[0]]
        else:
            self.in_order = known.get("in_order", self._first)

    @property
    def dialect(self) -> dict[str, Any]:
        return {} if self.in_order == self._first else {"in_order": self.in_order}

    def needs_format_2(self, used: Collection[str]) -> bool:
        return any("." in name and name not in self._first for name in used)

    def pieces(self, max_rows: int) -> list[Piece]:
        return pieces_of(self._lines(0), max_rows)

    def read(self, chunk: Chunk, fed: Collection[Fed], carried: Collection[str]) -> Block:
        records = [_parse(line.text) for line in self._cursor.take(chunk.offset, chunk.rows)]
        return Block(
            {each: [field_of(record, each.name) for record in records] for each in fed},
            {n: pa.array([_text(field_of(r, n)) for r in records], pa.string()) for n in carried},
            {place: record for place, record in enumerate(records) if isinstance(record, str)},
        )

    def _lines(self, offset: int) -> Iterator[Line]:
        return (line for line in read_lines(self._file, offset) if line.text.strip())


def _parse(line: str) -> dict[str, Any] | str:
    """The record, or why the line is none."""
    try:
        record = json_codec.parse(line, exact=True)
    except Malformed as error:
        return str(error)
    return record if isinstance(record, dict) else {"value": record}


def _is_list_of_rows(record: object) -> bool:
    rows = field_of(record, "value")
    return isinstance(rows, list) and len(rows) > 1


def _nested_names(sample: list[dict[str, Any]]) -> list[str]:
    def below(record: Mapping[str, Any], prefix: str, depth: int) -> Iterator[str]:
        for name, value in record.items():
            if prefix:
                yield prefix + name
            if isinstance(value, dict) and depth:
                yield from below(value, f"{prefix}{name}.", depth - 1)

    outer = {name for record in sample for name in record}
    return list({n: None for record in sample for n in below(record, "", 8) if n not in outer})


def _text(value: object) -> str | None:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, Decimal):
        return str(value)
    return None if value is None else json.dumps(value, default=_plain)


def _plain(value: object) -> object:
    return float(value) if isinstance(value, Decimal) else repr(value)
