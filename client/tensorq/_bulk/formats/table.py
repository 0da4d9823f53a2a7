"""What each input format gives: named columns, to be read a chunk at a time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, Protocol, TypeAlias

import pyarrow as pa

from tensorq_broker.errors import Malformed, brief
from tensorq_broker.wire.tensors import Array

from ..plan import Chunk

File: TypeAlias = IO[bytes]
# An array whose first axis is the rows, or one array-like for each row.
Column: TypeAlias = Array | list[Any]


@dataclass(frozen=True)
class Wishes:
    """What is known before a file is read, which helps to find a CSV file's header."""

    names: Collection[str]  # The header has all of these, if the file has one.
    needs_names: bool
    is_numeric: bool
    header: bool | None
    decimal: str | None


@dataclass
class Block:
    columns: dict[str, Column]
    keys: pa.Array | None = None
    errors: dict[int, str] = field(default_factory=dict)  # By place in the block.


class Table(Protocol):
    """Built from an open file, and either `Wishes` or the dialect that an earlier one found."""

    @property
    def dialect(self) -> dict[str, Any]: ...

    @property
    def names(self) -> Sequence[str]: ...

    def chunks(self) -> list[Chunk]: ...

    def read(self, chunk: Chunk, dtypes: Mapping[str, str], key: str | None) -> Block:
        """The columns in `dtypes`, which says what each is for. Quickest in the file's order."""


def matching(wanted: str, names: Sequence[str]) -> list[str]:
    """The names that are `wanted`; failing that, those that differ only in case and spaces."""
    loose = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return [name for name in names if name == wanted] or loose


def find_column(wanted: str, names: Sequence[str]) -> str:
    found = matching(wanted, names)
    if len(found) != 1:
        how_many = "more than one column" if found else "no column"
        raise Malformed(
            f"it has {how_many} {brief(wanted)}; its columns are {brief([*names], 300)}"
        )
    return found[0]
