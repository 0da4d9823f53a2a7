"""Numbers that are written as text. A cell that is not plainly a number fails its row."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tensorq_broker.errors import Malformed, brief
from tensorq_broker.wire.tensors import Array, as_array

from ..._tables.columns import Column
from .reader import Fed

# How R, spreadsheets and databases write a missing value. "nan" is a number.
_NULLS = {text.lower() for text in pyarrow.csv.ConvertOptions().null_values} - {"nan", "-nan"}
_NULLS |= {"none", "<na>", "\\n", "?"}
_NUMBER = re.compile(
    r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)|true|false", re.I
)
# 1,234 is over a thousand to some, and a little over one to others.
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
UNCLEAR_MARK = "has a mark that may group thousands; remove it, or pass --decimal"


class _UnclearMark(ValueError):
    pass


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def is_null(cell: str) -> bool:
    return cell.strip().lower() in _NULLS


def parse_columns(
    columns: Mapping[Fed, Sequence[str]], decimal: str | None, errors: dict[int, str]
) -> dict[Fed, Column]:
    """Columns of text, each for the dtype that it feeds. Those of one dtype are parsed together."""
    parsed: dict[Fed, Column] = {}
    for dtype in dict.fromkeys(fed.dtype for fed in columns):
        alike = {fed: cells for fed, cells in columns.items() if fed.dtype == dtype}
        if dtype == "bytes":
            for fed, cells in alike.items():
                parsed[fed] = [cell or None for cell in cells] if fed.has_missing else list(cells)
            continue
        joined = _parse_plain(list(chain.from_iterable(alike.values())), dtype, decimal)
        values, is_odd = (array.reshape(len(alike), -1) for array in joined)
        for at, (fed, cells) in enumerate(alike.items()):
            parsed[fed] = _with_odd_cells(fed, cells, values[at], is_odd[at], decimal, errors)
    return parsed


def _parse_plain(cells: list[str], dtype: str, decimal: str | None) -> tuple[Array, Array]:
    """The numbers that Arrow can parse, and which of the cells need a closer look."""
    kind, pattern = _plain_numbers(dtype, decimal)
    texts = pc.ascii_trim_whitespace(pa.array(cells, pa.large_string()))
    is_plain = pc.match_substring_regex(texts, f"^{pattern}$")
    texts = pc.if_else(is_plain, texts, "0")
    if decimal == ",":
        texts = pc.replace_substring(texts, ",", ".")
    values = np.array(texts.cast(kind))
    return values, ~np.array(is_plain) | np.isinf(values)


def _with_odd_cells(
    fed: Fed,
    cells: Sequence[str],
    values: Array,
    is_odd: Array,
    decimal: str | None,
    errors: dict[int, str],
) -> Column:
    nulls = np.zeros(len(cells), bool)
    for place in np.flatnonzero(is_odd).tolist():
        cell = cells[place]
        nulls[place] = is_null(cell) if fed.has_missing else not cell.strip()
        try:
            values[place] = 0 if nulls[place] else parse_number(cell, fed.dtype, decimal).real
        except (ValueError, ArithmeticError) as error:
            cause = UNCLEAR_MARK if isinstance(error, _UnclearMark) else f"is no {fed.dtype}"
            errors.setdefault(place, f"{brief(cell)} in column {brief(fed.name)} {cause}")
    return np.ma.MaskedArray(values, nulls) if nulls.any() else values


def parse_number(text: str, dtype: str, decimal: str | None = ".") -> float:
    text = text.strip()
    if not (is_number(text) and text.isascii()):
        raise Malformed(f"{brief(text)} is no number")
    if EITHER_WAY.fullmatch(text) if decimal is None else set(text) & {".", ","} - {decimal}:
        raise _UnclearMark
    spelled = {"true": "1", "false": "0"}.get(text.lower(), text.replace(",", "."))
    number: float = as_array(Decimal(spelled), dtype).item()
    return number


def _plain_numbers(dtype: str, decimal: str | None) -> tuple[pa.DataType, str]:
    """An Arrow type, and a pattern for the text that it parses with no loss to `dtype`."""
    if "int" in dtype or dtype == "bool":
        return (pa.uint64(), r"\d{1,19}") if dtype == "uint64" else (pa.int64(), r"-?\d{1,18}")
    # Rounding to float64 first can change how a number of many digits rounds to a narrower float.
    digits = r"\d+" if dtype in ("float32", "float64") else r"\d{1,7}"
    fraction = f"([{decimal}]{digits})?" if decimal else ""
    kind = pa.float32() if dtype == "float32" else pa.float64()
    return kind, rf"-?{digits}{fraction}([eE][+-]?\d{{1,3}})?"
