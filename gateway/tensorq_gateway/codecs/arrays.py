"""What the codecs share: shapes and sizes that are checked before any memory is spent on them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import BadRequest, quoted

Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = Any  # An array, a `Ragged` or a `Sparse`.
Tensors: TypeAlias = Mapping[str, Tensor]
Shape: TypeAlias = tuple[int, ...]
# Told of each number of bytes that a codec is about to use. It raises once they are too many.
Reserve: TypeAlias = Callable[[int], None]

MAX_RANK = 32
# These cost time and memory even when they are empty, so they count for this much more.
STRING_BYTES, TENSOR_BYTES = 64, 1024

_LENGTH_BYTES = 4


@cache
def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(object if dtype == "bytes" else dtype)


def dtype_name(array: Array) -> str:
    return _NAMES[array.dtype.kind, array.itemsize]


_NAMES = {
    (numpy_dtype(name).kind, numpy_dtype(name).itemsize): name
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128", "bytes"),
    )
}


def checked_shape(name: str, sizes: Sequence[Any], dtype: str, reserve: Reserve) -> Shape:
    """The shape that a caller states, once there is room for a tensor of it."""
    if len(sizes) > MAX_RANK:
        raise BadRequest(f"{quoted(name)} has {len(sizes):,} axes; the limit is {MAX_RANK}")
    shape = tuple(sizes)
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise BadRequest(f"{quoted(name)} has the shape {quoted(shape)}; use sizes of 0 or more")
    # An empty axis is left out, since the other axes are still written out as lists in JSON.
    count = math.prod(filter(None, shape))
    reserve(count * (STRING_BYTES if dtype == "bytes" else numpy_dtype(dtype).itemsize))
    return shape


def from_values(name: str, values: Collection[Any], dtype: str) -> Array:
    """A flat array of Python's numbers or bytes."""
    try:
        with np.errstate(over="raise"):
            return np.fromiter(values, numpy_dtype(dtype), len(values))
    except (OverflowError, FloatingPointError):
        raise BadRequest(f"{quoted(name)} holds a number that {dtype} cannot") from None


def check_count(name: str, count: int, shape: Shape) -> None:
    if count != (needed := math.prod(shape)):
        raise BadRequest(
            f"{quoted(name)} has {count:,} values; its shape {list(shape)} needs {needed:,}"
        )


def from_raw(name: str, raw: bytes, dtype: str, shape: Shape) -> Array:
    """Little-endian values in row-major order. Each string comes after its length."""
    if dtype == "bytes":
        return from_values(name, _strings(name, raw, math.prod(shape)), dtype).reshape(shape)
    kind = numpy_dtype(dtype)
    if len(raw) != (needed := math.prod(shape) * kind.itemsize):
        raise BadRequest(
            f"{quoted(name)} has {len(raw):,} bytes; {dtype} {list(shape)} needs {needed:,}"
        )
    if dtype == "bool":  # NumPy's own must be exactly 0 or 1.
        return np.frombuffer(raw, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(raw, kind).reshape(shape)


def to_raw(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    return b"".join(len(item).to_bytes(_LENGTH_BYTES, "little") + item for item in array.flat)


def dense(name: str, tensor: Tensor) -> Array:
    if not isinstance(tensor, np.ndarray):
        raise BadRequest(
            f"the output {quoted(name)} is ragged or sparse, which this cannot carry; leave it "
            "out, or send 'inputs' to /v1/models/NAME:predict"
        )
    return tensor


def _strings(name: str, raw: bytes, count: int) -> list[bytes]:
    strings: list[bytes] = []
    end = 0
    while len(strings) < count and end < len(raw):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(raw[end:start], "little")
        strings.append(raw[start:end])
    if len(strings) != count or end != len(raw):
        raise BadRequest(
            f"the {len(raw):,} bytes of {quoted(name)} are not {count:,} strings, each after "
            f"its length in {_LENGTH_BYTES} bytes"
        )
    return strings
