"""The dtypes that tensors travel in."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_NUMERIC = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
# Bytes live in object arrays: NumPy's own string dtypes drop trailing NULs.
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name).newbyteorder("<") for name in _NUMERIC}
DTYPES["bytes"] = np.dtype(object)
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# NumPy has no such dtype. Its values travel as float32, which holds each of them exactly.
BFLOAT16 = "bfloat16"
