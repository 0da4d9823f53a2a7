"""Reading encoded tensors without parsing them.

Most traffic is dense tensors of a few shapes. An encoding with the length and the headers of one
that was checked holds the same tensors with other numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .tensors import Array, Tensors

_MAX_LAYOUTS, _MAX_HEADER_BYTES = 256, 4096


class _Slot(NamedTuple):
    header: bytes
    header_at: int
    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Layout:
    slots: tuple[_Slot, ...]
    size: int

    def read(self, encoded: bytes) -> dict[str, Array]:
        """Read-only views of an encoding that has this layout."""
        return {s.name: np.ndarray(s.shape, s.dtype, encoded, s.start) for s in self.slots}

    def stack(self, joined: bytes) -> dict[str, Array] | None:
        """Joined encodings of this size, along a new first axis; `None` if any is unlike this."""
        table = np.ndarray((len(joined) // self.size, self.size), np.uint8, joined)
        stacked = {}
        for header, header_at, name, dtype, shape, start, stop in self.slots:
            if table[:, header_at:start].tobytes() != header * len(table):
                return None
            stacked[name] = table[:, start:stop].copy().view(dtype).reshape(-1, *shape)
        return stacked


_by_size: dict[int, Layout] = {}


def known_layout(encoded: bytes) -> Layout | None:
    layout = _by_size.get(len(encoded))
    for slot in layout.slots if layout else ():
        if not encoded.startswith(slot.header, slot.header_at):
            return None
    return layout


def remember_layout(encoded: bytes, tensors: Tensors, headers: Sequence[bytes]) -> None:
    """Given the tensors of a checked encoding, and the header expected before each."""
    slots, at = [], 0
    for (name, tensor), header in zip(tensors.items(), headers, strict=True):
        if not (isinstance(tensor, np.ndarray) and tensor.size and encoded.startswith(header, at)):
            return
        start = at + len(header)
        stop = start + tensor.nbytes
        slots.append(_Slot(header, at, name, tensor.dtype, tensor.shape, start, stop))
        at = stop
    if at == len(encoded) and sum(map(len, headers)) <= _MAX_HEADER_BYTES:
        if len(_by_size) >= _MAX_LAYOUTS:
            _by_size.clear()
        _by_size[at] = Layout(tuple(slots), at)
