"""Lines of UTF-8, each with where it starts and ends, whatever the line endings."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

from tensorq_broker.errors import Malformed
from tensorq_broker.wire.codec import MAX_REQUEST_BYTES

from .reader import File


@dataclass(slots=True)
class Line:
    text: str
    start: int
    end: int


class _Borrowed(io.TextIOWrapper):
    def close(self) -> None:
        """Leave the file open, since it is read again later."""


def read_lines(file: File, offset: int) -> Iterator[Line]:
    file.seek(offset)
    text = _Borrowed(file, encoding="utf-8", newline="")
    try:
        while line := text.readline(MAX_REQUEST_BYTES):
            if len(line) == MAX_REQUEST_BYTES:
                raise Malformed(f"a line is over the limit of {MAX_REQUEST_BYTES:,} characters")
            if "\0" in line[:2]:
                raise UnicodeError
            end = offset + (len(line) if line.isascii() else len(line.encode()))
            yield Line(line if offset else line.removeprefix("\ufeff"), offset, end)
            offset = end
    except UnicodeError:
        raise Malformed(f"it is not UTF-8, soon after byte {offset:,}; save it as UTF-8") from None
