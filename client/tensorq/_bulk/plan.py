"""A bulk job's plan: all that any process needs to score any chunk, and to do so alike."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from tensorq_broker.errors import Malformed
from tensorq_broker.wire import signatures
from tensorq_broker.wire.signatures import Signature

FORMAT = 1
_CHUNK_ROWS, _CHUNK_BYTES = 2**16, 2**24


class Chunk(NamedTuple):
    first_row: int
    rows: int
    offset: int = 0  # In bytes, for formats that have no index.


@dataclass(frozen=True)
class Plan:
    model: str
    signature_name: str
    signature: Signature  # With only the outputs that are wanted.
    source: str
    fingerprint: str
    out: str
    dialect: dict[str, Any]  # What the source's format found out about it.
    columns: dict[str, list[str]]  # For each input.
    key: str | None
    chunks: list[Chunk]

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    @property
    def dtypes(self) -> dict[str, str]:
        """For each column that is read, the dtype of the input that it feeds."""
        inputs = self.signature.inputs
        return {each: inputs[name].dtype for name, names in self.columns.items() for each in names}

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def loads(cls, text: bytes | str) -> "Plan":
        fields = json.loads(text)
        if (found := fields.pop("format")) != FORMAT:
            raise Malformed(f"the bulk job has format {found}, not {FORMAT}; upgrade tensorq")
        fields["signature"] = signatures.from_fields(fields["signature"])
        fields["chunks"] = [Chunk(*chunk) for chunk in fields["chunks"]]
        return cls(**fields)


def even_chunks(rows: int, row_bytes: float) -> list[Chunk]:
    step = max(1, min(_CHUNK_ROWS, int(_CHUNK_BYTES / max(row_bytes, 1))))
    return [Chunk(at, min(step, rows - at)) for at in range(0, rows, step)]


def chunks_of_records(records: Iterable[tuple[int, int]]) -> list[Chunk]:
    """From where each record starts and ends."""
    chunks: list[Chunk] = []
    first_row = rows = offset = 0
    for start, end in records:
        offset = offset if rows else start
        rows += 1
        if rows == _CHUNK_ROWS or end - offset >= _CHUNK_BYTES:
            chunks.append(Chunk(first_row, rows, offset))
            first_row, rows = first_row + rows, 0
    return [*chunks, Chunk(first_row, rows, offset)] if rows else chunks
