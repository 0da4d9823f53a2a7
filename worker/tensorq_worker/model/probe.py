"""Finding out whether a model's rows affect each other."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from tensorq_broker.wire.signatures import Signature
from tensorq_broker.wire.tensors import Array, Ragged, Tensor, Tensors

from .protocol import ModelCall, OutOfMemory, StepError
from .rows import count_rows, cut, fill_to, join, row_count

PROBE_ROWS = 6

# Kernels change with the number of rows, and so does rounding. With the shape fixed they do not,
# so a far fainter trace of the neighbours can be told from noise.
ACROSS_SIZES, SAME_SIZE = 1e-3, 1e-6
# Some models mix rows only when values are large, as in clipping by a global norm, or negative.
_NEIGHBOUR_SCALES = (255.0, -1e4)


class Coupled(Exception):
    """Merging would change answers. The message says how."""


def shape_obstacle(signature: Signature) -> str | None:
    """Why the declared shapes rule merging out. An output of unknown rank is left to the probe."""
    if not signature.inputs:
        return "it has no inputs"
    for name, spec in signature.inputs.items():
        if not spec.has_free_rows:
            return f"input {name!r} is {spec}, with no free first axis"
    for name, spec in signature.outputs.items():
        if spec.shape is not None and not spec.has_free_rows:
            return f"output {name!r} is {spec}, with no free first axis"
    return None


def probe(run: ModelCall, sample: Tensors, most_rows: int) -> bool:
    """Compare runs of the sample's rows, merged and apart.

    Raises `Coupled` if they disagree, and `StepError` if the model refuses the sample. Returns
    whether the rows had different outputs; if not, their agreement shows little.
    """
    rows = count_rows(sample)
    first = run(cut(sample, 0, 1))
    try:
        merged = _aligned(run(sample), rows)
        _compare(cut(merged, 0, 1), _aligned(first, 1), ACROSS_SIZES, "run alone")
        for start, stop in _parts(rows):
            apart = _aligned(run(cut(sample, start, stop)), stop - start)
            _compare(cut(merged, start, stop), apart, ACROSS_SIZES, "run apart")
        _try_other_neighbours(run, sample, merged)
        if most_rows > rows:
            with suppress(OutOfMemory):
                full = _aligned(run(fill_to(sample, most_rows)), most_rows)
                _compare(fill_to(merged, most_rows), full, ACROSS_SIZES, "in a full batch")
    except OutOfMemory:
        raise
    except StepError as error:
        for row in range(1, rows):
            run(cut(sample, row, row + 1))
        raise Coupled(f"it raises on rows that it accepts one by one: {error}") from None
    return any(differing(cut(merged, 0, 1), cut(merged, row, row + 1), 0) for row in range(1, rows))


def differing(expected: Tensors, actual: Tensors, tolerance: float) -> str | None:
    """The name of an output that differs by more than `tolerance`, relative to its magnitude."""
    return next((n for n in expected if not _agree(expected[n], actual[n], tolerance)), None)


def _parts(rows: int) -> Iterator[tuple[int, int]]:
    half = max(rows // 2, 2)
    yield 1, half
    if half < rows:
        yield half, rows


def _try_other_neighbours(run: ModelCall, sample: Tensors, merged: Tensors) -> None:
    rows = count_rows(sample)
    for row in (0, rows - 1):
        own = cut(sample, row, row + 1)
        others = [fill_to(own, rows)]
        if any(tensor.dtype.kind == "f" for tensor in sample.values()):
            others += [_scaled(sample, scale) for scale in _NEIGHBOUR_SCALES]
        for other in others:
            mixed = join([cut(other, 0, row), own, cut(other, row + 1, rows)])
            try:
                outputs = _aligned(run(mixed), rows)
            except StepError:
                continue  # The made-up neighbours were not valid.
            # Other lengths change a ragged input's shape, and with it the rounding.
            is_ragged = any(isinstance(tensor, Ragged) for tensor in sample.values())
            tolerance = ACROSS_SIZES / 10 if is_ragged else SAME_SIZE
            expected, actual = cut(merged, row, row + 1), cut(outputs, row, row + 1)
            _compare(expected, actual, tolerance, "beside other rows")


def _scaled(tensors: Tensors, scale: float) -> Tensors:
    def scaled(array: Array) -> Array:
        if array.dtype.kind != "f":
            return array
        limit = np.finfo(array.dtype).max
        return np.asarray(np.clip(array.astype(float) * scale, -limit, limit), array.dtype)

    return {
        name: Ragged(scaled(t.values), t.row_splits) if isinstance(t, Ragged) else scaled(t)
        for name, t in tensors.items()
    }


def _aligned(outputs: Tensors, rows: int) -> Tensors:
    for name, tensor in outputs.items():
        if row_count(tensor) != rows:
            raise Coupled(f"output {name!r} has shape {tensor.shape} for {rows} row(s)")
    return outputs


def _compare(expected: Tensors, actual: Tensors, tolerance: float, when: str) -> None:
    if name := differing(expected, actual, tolerance):
        raise Coupled(f"a row's output {name!r} changes when it is {when}")


def _agree(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    if isinstance(expected, Ragged) and isinstance(actual, Ragged):
        same_lengths = np.array_equal(expected.row_splits, actual.row_splits)
        return same_lengths and _agree(expected.values, actual.values, tolerance)
    if isinstance(expected, Ragged) or isinstance(actual, Ragged) or expected.shape != actual.shape:
        return False
    if expected.dtype.kind not in "fc":
        return bool(np.array_equal(expected, actual))
    if tolerance:
        tolerance = max(tolerance, 8 * float(np.finfo(expected.dtype).eps))
    magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    with np.errstate(all="ignore"):
        return bool(np.allclose(expected, actual, 0, tolerance * magnitude, equal_nan=True))
