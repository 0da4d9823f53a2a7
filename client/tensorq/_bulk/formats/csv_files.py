"""CSV. A cell that is not plainly what its input needs fails its row."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from tensorq_broker.errors import brief

from ..plan import Chunk, chunks_of_records
from .csv_dialect import EITHER_WAY, Dialect, is_number, records, sniff
from .table import Block, Column, File, Wishes


class CsvTable:
    def __init__(self, file: File, known: Wishes | dict[str, Any]) -> None:
        self._file = file
        self._dialect = sniff(file, known) if isinstance(known, Wishes) else Dialect(**known)
        self.dialect = self._dialect._asdict()
        self.names = [name for name in self._dialect.names if name]

    def chunks(self) -> list[Chunk]:
        lines = records(self._file, self._dialect.data_offset, self._dialect.delimiter)
        return chunks_of_records((line.start, line.end) for line in lines)

    def read(self, chunk: Chunk, dtypes: Mapping[str, str], key: str | None) -> Block:
        names, block, rows = self._dialect.names, Block({}), []
        width = max(place for place, name in enumerate(names) if name) + 1
        lines = islice(records(self._file, chunk.offset, self._dialect.delimiter), chunk.rows)
        for place, (cells, _, _) in enumerate(lines):
            if len(cells) != width:
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    block.errors[place] = f"it has {len(cells)} cells, and should have {width}"
                cells = (cells + [""] * width)[:width]
            rows.append(cells)
        columns = dict(zip(names, zip(*rows, strict=True), strict=False))
        for name, dtype in dtypes.items():
            block.columns[name] = self._parse(name, columns[name], dtype, block.errors)
        block.keys = pa.array(columns[key], pa.string()) if key else None
        return block

    def _parse(self, name: str, cells: Sequence[str], dtype: str, errors: dict[int, str]) -> Column:
        if dtype == "bytes":
            return np.array([cell.encode() for cell in cells], object)
        kind, decimal = float if dtype.startswith("float") else int, self._dialect.decimal
        joined = "".join(cells)
        if joined.isascii() and "_" not in joined and (decimal == "." or "." not in joined):
            with suppress(ValueError, OverflowError):
                return np.array(list(map(kind, cells)), kind)
        values: list[float] = []
        for place, cell in enumerate(cells):
            try:
                values.append(_number(cell.strip(), decimal, kind is int))
            except (ValueError, ArithmeticError) as error:
                cause = error if isinstance(error, _Unclear) else f"is no {dtype}"
                errors.setdefault(place, f"{brief(cell)} in column {brief(name)} {cause}")
                values.append(0)
        return np.array(values, float) if kind is float else values


class _Unclear(ValueError):
    pass


def _number(cell: str, decimal: str | None, whole: bool) -> float:
    if not (is_number(cell) and cell.isascii()):
        raise ValueError
    if cell.lower() in ("true", "false"):
        return int(cell.lower() == "true")
    marks = set(cell) & {".", ","}
    if EITHER_WAY.fullmatch(cell) if decimal is None else marks - {decimal}:
        raise _Unclear("has a mark that may group thousands; remove it, or pass --decimal")
    value = Decimal(cell.replace(",", "."))
    if whole and (value.adjusted() > 20 or value != int(value)):
        raise ValueError
    return int(value) if whole else float(value)
