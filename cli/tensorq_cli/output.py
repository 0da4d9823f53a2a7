"""Printing. What came from Redis or a file is text: never markup, never a terminal's escapes."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime

import typer
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table
from rich.text import Text

from tensorq_broker.errors import Refused, printable


def console() -> Console:
    # In a pipe there is no width to fit, and nothing may be cut off.
    return Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 250
    )


def say(text: str) -> None:
    print(printable(text))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=asdict))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = [Column(header, overflow="fold") for header in headers]
    built = Table(*columns, box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for row in rows:
        built.add_row(*(c if isinstance(c, Text) else Text(printable(str(c))) for c in row))
    return built


def progress(*more: ProgressColumn) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        *more,
        TimeRemainingColumn(),
        console=Console(stderr=True),
    )


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        print(file=sys.stderr)
        raise Refused("there was no answer, so nothing was changed; pass --yes to go ahead")
    if answer.strip().lower() not in ("y", "yes"):
        raise typer.Abort


def duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    for limit, unit, size in ((1e3, "ms", 1), (1e5, "s", 1e3), (6e6, "min", 6e4)):
        if ms < limit:
            return f"{ms / size:.3g} {unit}"
    return f"{ms / 3.6e6:.1f} h"


def moment(ms: int) -> str:
    return datetime.fromtimestamp(ms / 1000, UTC).isoformat(" ", "milliseconds")[:-6] + " UTC"
