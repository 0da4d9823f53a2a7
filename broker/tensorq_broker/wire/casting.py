"""Converting an input to its signature's dtype, without changing what it says."""

import numpy as np

from ..errors import Malformed, brief
from .tensors import DTYPE_NAMES, DTYPES, Array, Ragged, Tensor


def cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    """Floats may round but must stay finite; anything else must convert exactly."""
    if isinstance(tensor, Ragged):
        return Ragged(cast_array(name, tensor.values, dtype), tensor.row_splits)
    return cast_array(name, tensor, dtype)


def cast_array(name: str, array: Array, dtype: str) -> Array:
    source, target = array.dtype, DTYPES[dtype]
    if source == target:
        return array
    if array.size == 0:
        return np.empty(array.shape, target)
    if "O" in (source.kind, target.kind) or (source.kind == "c" and target.kind != "c"):
        raise Malformed(f"{brief(name)} is {DTYPE_NAMES[source]}; the model takes {dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(target)
        if source.kind in "fc" and target.kind in "fc":
            wrong = np.isfinite(array) & ~np.isfinite(converted)
        else:
            # There and back catches rounding; the comparison across catches a sign that wrapped.
            wrong = (converted.real.astype(source) != array) | (converted != array)
    if wrong.any():
        value = array[wrong].flat[0]
        raise Malformed(f"{brief(name)} holds {value}, which the model's {dtype} cannot")
    return converted
