"""TensorFlow Serving never checks a shape against the signature, and its callers rely on that.

Workers do check. These are the two departures that can be made to fit with the same answer.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorq import TensorSpec

from ...errors import BadRequest
from ..arrays import Tensor, Tensors, dense

MAX_SINGLE_ROWS = 1024


def add_axes(inputs: Tensors, specs: Mapping[str, TensorSpec]) -> tuple[Tensors, int]:
    """Give (n) the last axis of an input declared (?, 1). Also says how many axes all gained."""
    missing = {name: _missing_axes(tensor, specs.get(name)) for name, tensor in inputs.items()}
    widened = {
        name: tensor.reshape(*tensor.shape, *[1] * missing[name]) if missing[name] else tensor
        for name, tensor in inputs.items()
    }
    return widened, min(missing.values(), default=0)


def drop_axes(outputs: Tensors, count: int) -> Tensors:
    """Undo `add_axes` for the outputs that end in as many axes of size 1."""
    if not count:
        return outputs
    return {
        name: tensor.reshape(tensor.shape[:-count])
        if isinstance(tensor, np.ndarray) and tensor.shape[-count:] == (1,) * count
        else tensor
        for name, tensor in outputs.items()
    }


def split_rows(inputs: Tensors, specs: Mapping[str, TensorSpec]) -> list[Tensors]:
    """A request for each instance if the model is declared to take exactly one; else just one."""
    declared = {
        spec.shape[0] if _is_dense(spec) and spec.shape else None for spec in specs.values()
    }
    if declared != {1} or not inputs:
        return [inputs]
    rows = len(next(iter(inputs.values())))
    if rows > MAX_SINGLE_ROWS:
        raise BadRequest(
            f"there are {rows:,} instances; for a model that takes one row at a time, the limit "
            f"is {MAX_SINGLE_ROWS:,}"
        )
    return [{n: t[row : row + 1] for n, t in inputs.items()} for row in range(rows)]


def join_rows(results: Sequence[Tensors]) -> Tensors:
    try:
        return {n: np.concatenate([dense(n, each[n]) for each in results]) for n in results[0]}
    except (KeyError, ValueError):
        raise BadRequest("the instances' outputs do not stack; send one at a time") from None


def _is_dense(spec: TensorSpec) -> bool:
    return not (spec.ragged or spec.sparse)


def _missing_axes(tensor: Tensor, spec: TensorSpec | None) -> int:
    if spec is None or spec.shape is None or not _is_dense(spec):
        return 0
    # A scalar may stand for one row; no other free axis is made up.
    declared = (1, *spec.shape[1:]) if spec.has_free_rows else spec.shape
    missing = declared[len(tensor.shape) :]
    return len(missing) if set(missing) == {1} else 0
