"""Finding out whether a model's rows affect each other.

The probe makes two kinds of comparison. A row is run beside other rows, in a batch of the same
size: the arithmetic is then the same, so even a faint change shows that rows mix. And it is run in
batches of other sizes, where kernels and rounding change too, by up to a few percent in TF32 or
bfloat16. There a change counts only if it stands out from the model's own noise.
"""

from contextlib import suppress
from functools import cached_property
from itertools import pairwise

import numpy as np

from tensorq_broker.wire.signatures import Signature
from tensorq_broker.wire.tensors import Array, Ragged, Tensor, Tensors, map_values, values_of

from .agreement import agree, differing, gap, has_same_places, is_float, scatter
from .protocol import ModelCall, OutOfMemory, StepError
from .rows import bytes_per_row, count_rows, cut, fill_to, join, row_count

PROBE_ROWS = 6

# What is always taken for rounding, as a share of an output's largest value. Other lengths change
# a ragged input's shape, and with it the rounding.
_ACROSS_SIZES, _ACROSS_LENGTHS, _SAME_SIZE = 1e-3, 1e-4, 1e-6
# A noisy model is allowed this many times its measured noise, but never more than `_MAX_NOISE`.
_NOISE_FACTOR, _MAX_NOISE = 4, 0.05
# Noise can tip a near tie, so in a noisy model this share of ids or labels may change with size.
_MAX_TIPPED = 1 / 3
# Some models mix rows only when values are large, as in clipping by a global norm, or negative.
_NEIGHBOUR_SCALES = (255.0, -1e4)


class Coupled(Exception):
    """Merging would change answers. The message says how."""


def shape_obstacle(signature: Signature) -> str | None:
    """Why the declared shapes rule merging out. An output of unknown rank is left to the probe."""
    if not signature.inputs:
        return "it has no inputs"
    for name, spec in (*signature.inputs.items(), *signature.outputs.items()):
        if spec.sparse:
            return f"{name!r} is sparse"
    for name, spec in signature.inputs.items():
        if not spec.has_free_rows:
            return f"input {name!r} is {spec}, with no free first axis"
    for name, spec in signature.outputs.items():
        if spec.shape is not None and not spec.has_free_rows:
            return f"output {name!r} is {spec}, with no free first axis"
    return None


def probe(run: ModelCall, sample: Tensors, most_rows: int, most_bytes: int) -> bool:
    """Compare runs of the sample's rows, merged and apart. `run` must stay on one replica.

    Raises `Coupled` if they disagree, and `StepError` if the model refuses the sample. Returns
    whether the rows had different outputs; if not, their agreement shows little.
    """
    rows = count_rows(sample)
    try:
        merged = _Probe(run, sample).check(most_rows, most_bytes)
    except OutOfMemory:
        raise
    except StepError as error:
        for row in range(rows):
            run(cut(sample, row, row + 1))
        raise Coupled(f"it raises on rows that it accepts one by one: {error}") from None
    return any(differing(cut(merged, 0, 1), cut(merged, row, row + 1), 0) for row in range(1, rows))


class _Probe:
    def __init__(self, run: ModelCall, sample: Tensors) -> None:
        self._model_call = run
        self._sample = sample
        self._rows = count_rows(sample)
        self._merged = self._run(sample)

    def check(self, most_rows: int, most_bytes: int) -> Tensors:
        """Returns the sample's outputs, unless it raises `Coupled`."""
        sample, merged, rows = self._sample, self._merged, self._rows
        self._try_other_neighbours(sample, merged)
        bounds = sorted({0, 1, min(max(rows // 2, 2), rows), rows})
        self._try_other_sizes([cut(sample, *span) for span in pairwise(bounds)], "run apart")
        full = min(most_rows, most_bytes // max(bytes_per_row(sample), bytes_per_row(merged), 1))
        if full > rows:
            with suppress(OutOfMemory):
                self._try_other_sizes([fill_to(sample, full)], "in a full batch")
        return merged

    def _try_other_sizes(self, batches: list[Tensors], when: str) -> None:
        """`batches` hold the sample's rows in order, once or repeated."""
        results = list(map(self._run, batches))
        actual = _joined(results)
        expected = fill_to(self._merged, count_rows(actual))
        if not differing(expected, actual, _ACROSS_SIZES):
            return
        # A kernel that only large batches get brings noise that small ones do not show.
        first = cut(actual, 0, self._rows)
        noise = {n: max(self._noise[n], scatter(self._merged[n], first[n])) for n in self._noise}
        is_noisy = max(noise.values(), default=0) > _ACROSS_LENGTHS
        for name, tensor in expected.items():
            if name in noise:
                is_same = agree(tensor, actual[name], allowance(noise[name]))
            else:
                is_same = _changed_share(tensor, actual[name]) <= (_MAX_TIPPED if is_noisy else 0)
            if not is_same:
                raise _changes(name, when)
        # What passed for noise must not depend on what the other rows hold.
        for batch, result in zip(batches, results, strict=True):
            if count_rows(batch) > 1:
                self._try_other_neighbours(batch, result)

    def _try_other_neighbours(self, batch: Tensors, outputs: Tensors) -> None:
        rows = count_rows(batch)
        for row in (0, rows - 1):
            own, expected = cut(batch, row, row + 1), cut(outputs, row, row + 1)
            for other in _neighbours(batch, own):
                mixed = join([cut(other, 0, row), own, cut(other, row + 1, rows)])
                try:
                    actual = cut(self._run(mixed), row, row + 1)
                except StepError:
                    continue  # The made-up neighbours were not valid.
                is_same_size = all(has_same_places(batch[name], mixed[name]) for name in batch)
                for name, tensor in expected.items():
                    if not self._is_unmoved(name, tensor, actual[name], is_same_size):
                        raise _changes(name, "beside other rows")

    def _is_unmoved(self, name: str, expected: Tensor, actual: Tensor, is_same_size: bool) -> bool:
        least = _SAME_SIZE if is_same_size else _ACROSS_LENGTHS
        if agree(expected, actual, least):
            return True
        noise = self._jitter if is_same_size else self._noise
        return agree(expected, actual, allowance(noise.get(name, 0), least))

    @cached_property
    def _noise(self) -> dict[str, float]:
        """For each float output, the most that one more row in the batch changes it.

        Each row is run beside copies of itself, so that mixing is not measured as noise.
        """
        singles = [cut(self._sample, row, row + 1) for row in range(self._rows)]
        by_size = [
            _joined([cut(self._run(fill_to(single, size)), 0, 1) for single in singles])
            for size in range(1, self._rows + 1)
        ]
        return {
            name: max((gap(a[name], b[name]) for a, b in pairwise(by_size)), default=0)
            for name, tensor in self._merged.items()
            if is_float(tensor)
        }

    @cached_property
    def _jitter(self) -> dict[str, float]:
        """For each output, how much the same batch differs between runs, as on a GPU it may."""
        again = [self._run(self._sample) for _ in range(2)]
        gaps = {n: max(gap(t, each[n]) for each in again) for n, t in self._merged.items()}
        return {name: found for name, found in gaps.items() if found <= _ACROSS_SIZES}

    def _run(self, batch: Tensors) -> Tensors:
        outputs, rows = self._model_call(batch), count_rows(batch)
        for name, tensor in outputs.items():
            if row_count(tensor) != rows:
                raise Coupled(f"output {name!r} has shape {tensor.shape} for {rows} row(s)")
        return outputs


def _neighbours(batch: Tensors, own: Tensors) -> list[Tensors]:
    """Other batches of as many rows, to put the row `own` into."""
    others = [fill_to(own, count_rows(batch))]
    if any(isinstance(tensor, Ragged) for tensor in batch.values()):
        others.append({n: map_values(lambda values: values[::-1], t) for n, t in batch.items()})
    if any(tensor.dtype.kind == "f" for tensor in batch.values()):
        others += [_scaled(batch, scale) for scale in _NEIGHBOUR_SCALES]
    return others


def _scaled(tensors: Tensors, scale: float) -> Tensors:
    def scaled(array: Array) -> Array:
        if array.dtype.kind != "f":
            return array
        limit = np.finfo(array.dtype).max
        return np.asarray(np.clip(array.astype(float) * scale, -limit, limit), array.dtype)

    return {name: map_values(scaled, tensor) for name, tensor in tensors.items()}


def allowance(noise: float, least: float = _ACROSS_SIZES) -> float:
    """How far outputs may differ, for a model whose own noise was measured as `noise`."""
    return max(least, min(_NOISE_FACTOR * noise, _MAX_NOISE))


def _changed_share(expected: Tensor, actual: Tensor) -> float:
    if not has_same_places(expected, actual):
        return 1
    changed = values_of(expected) != values_of(actual)
    return int(changed.sum()) / max(changed.size, 1)


def _joined(results: list[Tensors]) -> Tensors:
    try:
        return join(results)
    except ValueError:
        raise Coupled("the shape of an output depends on the other rows") from None


def _changes(name: str, when: str) -> Coupled:
    return Coupled(f"a row's output {name!r} changes when it is {when}")
