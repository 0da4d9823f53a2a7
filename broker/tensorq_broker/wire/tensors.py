"""The values that travel: NumPy arrays of a few dtypes, and ragged tensors made of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import Malformed, brief

Array: TypeAlias = NDArray[Any]

BARE = ""  # The name of a tensor sent without one, to a model with one input.
MAX_RANK = 32

_NUMERIC = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
# Bytes live in object arrays: NumPy's own string dtypes drop trailing NULs.
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name).newbyteorder("<") for name in _NUMERIC}
DTYPES["bytes"] = np.dtype(object)
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True, init=False, eq=False)
class Ragged:
    """Rows of different lengths: row `i` is `values[row_splits[i]:row_splits[i + 1]]`."""

    values: Array
    row_splits: NDArray[np.int64]

    def __init__(self, values: ArrayLike, row_splits: ArrayLike) -> None:
        array, splits = as_array(values), as_array(row_splits)
        if array.ndim == 0:
            raise Malformed("the values of a ragged tensor need at least one axis")
        if splits.ndim != 1 or splits.size == 0 or splits.dtype.kind not in "iu":
            raise Malformed("row_splits must be a flat list of integers that starts with 0")
        if splits[0] != 0 or splits[-1] != len(array) or (splits[1:] < splits[:-1]).any():
            raise Malformed(f"row_splits must rise from 0 to the number of values, {len(array)}")
        object.__setattr__(self, "values", array)
        object.__setattr__(self, "row_splits", splits.astype(np.int64))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (len(self), None, *self.values.shape[1:])

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, row: int) -> Array:
        row = range(len(self))[row]
        return self.values[self.row_splits[row] : self.row_splits[row + 1]]

    def copy(self) -> "Ragged":
        return Ragged(self.values.copy(), self.row_splits)

    def tolist(self) -> list[Any]:
        return [self[row].tolist() for row in range(len(self))]


Tensor: TypeAlias = Array | Ragged
Tensors: TypeAlias = dict[str, Tensor]


def copied(tensors: Tensors) -> Tensors:
    """Arrays that are writable, and own their memory."""
    return {name: tensor.copy() for name, tensor in tensors.items()}


def as_tensors(inputs: object) -> Tensors:
    """Convert a caller's inputs: one array-like, or a mapping of them."""
    if not isinstance(inputs, Mapping):
        return {BARE: inputs if isinstance(inputs, Ragged) else as_array(inputs)}
    tensors: Tensors = {}
    for name, value in inputs.items():
        if not isinstance(name, str) or name == BARE:
            raise Malformed(f"an input's name must be non-empty text, not {brief(name)}")
        try:
            tensors[name] = value if isinstance(value, Ragged) else as_array(value)
        except Malformed as error:
            raise Malformed(f"{brief(name)}: {error}") from None
    return tensors


def as_array(value: object) -> Array:
    """Convert an array, list, number, str or bytes to an array with a dtype of the format."""
    if type(value) is np.ndarray and value.dtype in DTYPE_NAMES and value.dtype.kind != "O":
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise Malformed("a masked array would lose its mask; send array.filled(...)")
    try:
        # Text is never left to np.asarray, which pads every item to the longest.
        array = np.asarray(value, dtype=object if _has_text(value) else None)
    except ValueError:
        raise Malformed(
            "the lists are uneven or too deep; send rows of different lengths as tensorq.Ragged"
        ) from None
    if array.dtype.kind in "OSUT":
        items = [_as_bytes(item) for item in np.asarray(value, dtype=object).ravel().tolist()]
        return np.array(items, dtype=object).reshape(array.shape)
    dtype = array.dtype.newbyteorder("<")
    if dtype not in DTYPE_NAMES:
        raise Malformed(f"dtype {array.dtype} cannot be sent; use one of {', '.join(DTYPES)}")
    return array.astype(dtype, copy=False)


def _has_text(value: object, depth: int = 0) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, str | bytes)
    if depth >= MAX_RANK:
        raise ValueError
    is_plain = set(map(type, value)) <= {int, float, bool}
    return not is_plain and any(_has_text(item, depth + 1) for item in value)


def _as_bytes(item: object) -> bytes:
    if isinstance(item, bytes):
        return bytes(item)
    if not isinstance(item, str):
        raise Malformed(f"a tensor holds only numbers or only text, in even lists: {brief(item)}")
    try:
        return item.encode()
    except UnicodeEncodeError:
        raise Malformed(f"{brief(item)} is not valid Unicode") from None
