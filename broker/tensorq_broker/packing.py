"""A command as Redis's protocol has it. A batch's arguments are packed a run at a time."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple


class Names(NamedTuple):
    """One argument for each name, with `prefix` before it. Both are ASCII."""

    names: Sequence[str]
    prefix: str = ""


# A list stands for one argument for each of its items.
Argument = bytes | str | int | list[bytes] | Names


def count(arguments: Iterable[Argument]) -> int:
    return sum(
        [len(a.names) if type(a) is Names else len(a) if type(a) is list else 1 for a in arguments]
    )


def pack(command: Sequence[Argument]) -> bytes:
    """Neighbours of one length have the same header, so one `join` packs them all."""
    parts = [b"*%d" % count(command)]
    for each in command:
        if isinstance(each, Names):
            for size, names in groupby(each.names, len):
                text = f"\r\n${len(each.prefix) + size}\r\n{each.prefix}"
                parts.append((text + text.join(names)).encode("ascii"))
        elif isinstance(each, list):
            for size, values in groupby(each, len):
                header = b"\r\n$%d\r\n" % size
                parts += (header, header.join(values))
        else:
            value = each if isinstance(each, bytes) else str(each).encode()
            parts += (b"\r\n$%d\r\n" % len(value), value)
    parts.append(b"\r\n")
    return b"".join(parts)
