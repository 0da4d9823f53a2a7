"""Working out how a CSV file was saved. Where the file does not show it, the user must say."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from tensorq_broker.errors import Malformed, brief
from tensorq_broker.wire.codec import MAX_REQUEST_BYTES

from .table import File, Wishes, matching
from .text import read_lines

_SAMPLE_RECORDS = 300
_DELIMITERS = ("\t", ";", "|", ",")  # A comma last: it also stands inside numbers and text.
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf)|true|false", re.I)
# 1,234 is a thousand and more to some, and little over one to others.
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Dialect(NamedTuple):
    delimiter: str
    decimal: str | None  # None: each cell must show it.
    names: list[str]
    data_offset: int


class Line(NamedTuple):
    cells: list[str]
    start: int
    end: int


def records(file: File, offset: int, delimiter: str) -> Iterator[Line]:
    """Records that are not blank. One may span lines, inside quotes."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_REQUEST_BYTES))
    lines, end = read_lines(file, offset), offset

    def continuation() -> Iterator[str]:
        nonlocal end
        for line, _, end in lines:  # noqa: B007
            yield line
        raise csv.Error("a quote is never closed")

    for line, start, end in lines:
        if '"' not in line:
            cells = line.rstrip("\r\n").split(delimiter)
        else:
            try:
                quoted = chain([line], continuation())
                is_spaced = f'{delimiter} "' in line
                cells = next(
                    csv.reader(quoted, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
                )
            except csv.Error as error:
                raise Malformed(f"in the record at byte {start:,}, {error}") from None
        if any(map(str.strip, cells)):
            yield Line(cells, start, end)


def sniff(file: File, wishes: Wishes) -> Dialect:
    samples, faults = {}, {}
    for delimiter in _DELIMITERS:
        try:
            samples[delimiter] = list(islice(records(file, 0, delimiter), _SAMPLE_RECORDS))
        except Malformed as error:
            faults[delimiter] = error
    if faults and all(_width(sample) <= 1 for sample in samples.values()):
        # With only one column in sight, the delimiter that parts them is one that failed.
        raise faults.popitem()[1]
    if not any(samples.values()):
        raise Malformed("it is empty")
    delimiter, header = _by_names(samples, wishes) or _by_shape(samples, wishes)
    sample = samples[delimiter]
    if header is None:
        first = 0 if wishes.header is False else _first_full(sample)
        names, data = [str(n + 1) for n in range(_width(sample))], sample[first:]
    else:
        _check_titles(sample[:header], sample[header], wishes)
        names, data = [cell.strip() for cell in sample[header].cells], sample[header + 1 :]
    decimal = wishes.decimal or _decimal(delimiter, data, wishes)
    return Dialect(delimiter, decimal, names, data[0].start if data else sample[-1].end)


def _by_names(samples: dict[str, list[Line]], wishes: Wishes) -> tuple[str, int] | None:
    """The first record that has all the wanted names, under the delimiter that fits best."""
    found = []
    for delimiter, sample in samples.items() if wishes.header is not False else ():
        for place, line in enumerate(sample):
            if all(matching(name, line.cells) for name in wishes.names):
                below = sample[place + 1 :]
                fit = sum(len(each.cells) == len(line.cells) for each in below) / max(len(below), 1)
                found.append(((len(line.cells) > 1, fit), delimiter, place))
                break
    return max(found, key=lambda each: each[0])[1:] if found else None


def _by_shape(samples: dict[str, list[Line]], wishes: Wishes) -> tuple[str, int | None]:
    def evenness(delimiter: str) -> tuple[bool, float]:
        sample = samples[delimiter]
        width = _width(sample)
        share = sum(len(line.cells) == width for line in sample) / max(len(sample), 1)
        return width > 1 and delimiter != "," and share >= 0.5, share * (width > 1)

    delimiter = max(samples, key=evenness)
    sample = samples[delimiter]
    first = _first_full(sample)
    if wishes.header is not None or wishes.needs_names:
        return delimiter, None if wishes.header is False else first
    cells = [cell.strip() for cell in sample[first].cells if cell.strip()]
    numeric = [is_number(cell) for cell in cells]
    is_count = any(cells == [str(n + base) for n in range(len(cells))] for base in (0, 1))
    if wishes.is_numeric and not any(numeric):
        if len(cells) > 1 or all(is_number(line.cells[0]) for line in sample[first + 1 :][:1]):
            return delimiter, first
    elif wishes.is_numeric and all(numeric) and not is_count:
        if first and _width(sample) == 2 and delimiter == ",":
            raise Malformed("its commas may part columns or be decimal commas; pass --columns")
        return delimiter, None
    raise Malformed(
        f"it does not show whether {brief(sample[first].cells)} is a header; "
        "pass --columns, --header or --no-header"
    )


def _check_titles(titles: Sequence[Line], header: Line, wishes: Wishes) -> None:
    for line in titles if not wishes.header else ():
        is_full = len(line.cells) == len(header.cells) and all(map(str.strip, line.cells))
        if is_full and (not wishes.is_numeric or any(map(is_number, line.cells))):
            raise Malformed(
                f"{brief(line.cells)}, above {brief(header.cells)}, may be a title or a row; "
                "pass --header or --no-header"
            )


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def _width(sample: Sequence[Line]) -> int:
    widths = Counter(len(line.cells) for line in reversed(sample))
    return widths.most_common(1)[0][0] if widths else 0


def _first_full(sample: Sequence[Line]) -> int:
    """The first record that is no title. A title begins with text, and leaves columns empty."""

    def filled(line: Line) -> int:
        return sum(bool(cell.strip()) for cell in line.cells)

    usual = Counter(map(filled, reversed(sample))).most_common(1)[0][0]
    for place, line in enumerate(sample):
        is_named = len(line.cells) == _width(sample) and filled(line) >= usual - (not line.cells[0])
        has_number = len(line.cells) == _width(sample) and any(map(is_number, line.cells))
        if is_named or has_number or is_number(line.cells[0]):
            return place
    return 0


def _decimal(delimiter: str, data: Sequence[Line], wishes: Wishes) -> str | None:
    cells = {cell.strip() for line in data for cell in line.cells if is_number(cell)}
    marked = {cell for cell in cells if cell.count(".") + cell.count(",") == 1}
    shown = {"," if "," in cell else "." for cell in marked if not EITHER_WAY.fullmatch(cell)}
    if len(shown) == 1:
        return shown.pop()
    if delimiter != ";" and not any("," in cell for cell in cells):
        return "."
    if marked and not shown and wishes.is_numeric:
        raise Malformed(
            f"{min(marked)} may have a decimal mark or a thousands mark; pass --decimal"
        )
    return None
