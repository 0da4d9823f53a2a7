"""From a file's columns to a model's inputs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorq_broker.errors import Malformed, brief
from tensorq_broker.wire.signatures import Signature, TensorSpec, format_shape
from tensorq_broker.wire.tensors import Array, as_array

from .formats.table import Block, find_column, matching


class Rows(NamedTuple):
    """Rows of a block whose inputs have the same shapes."""

    places: Array
    inputs: dict[str, Array]

    def cut(self, start: int, stop: int) -> "Rows":
        return Rows(self.places[start:stop], {n: a[start:stop] for n, a in self.inputs.items()})


def choose_columns(
    signature: Signature, names: Sequence[str], asked: Sequence[str] | None, key: str | None
) -> dict[str, list[str]]:
    inputs = list(signature.inputs)
    if len(inputs) == 1:
        if not asked and matching(inputs[0], names):
            asked = inputs
        in_order = asked or [name for name in names if name != key]
        if not in_order:
            raise Malformed("it has no column but the key")
        return {inputs[0]: [find_column(name, names) for name in in_order]}
    if asked or not inputs:
        raise Malformed(f"--columns is for a model with one input, and this one has {inputs}")
    # The workers may fill an input in, such as a mask. If they do not, they name what is missing.
    present = [name for name in inputs if matching(name, names)] or inputs
    return {name: [find_column(name, names)] for name in present}


def has_rows_axis(spec: TensorSpec) -> bool:
    """Otherwise a row of the file is the whole tensor."""
    return spec.shape is None or spec.shape[:1] in ((None,), (1,))


def row_shape(spec: TensorSpec) -> tuple[int | None, ...] | None:
    return spec.shape and spec.shape[has_rows_axis(spec) :]


def gather(
    block: Block, count: int, columns: Mapping[str, Sequence[str]], signature: Signature
) -> Iterator[Rows]:
    """The rows that can be sent. The others get their error in `block.errors`."""
    for rows in _alike(block, count):
        try:
            yield Rows(
                rows.places,
                {
                    name: _shaped(
                        name, [rows.inputs[each] for each in names], signature.inputs[name]
                    )
                    for name, names in columns.items()
                },
            )
        except Malformed as error:
            block.errors |= dict.fromkeys(rows.places.tolist(), str(error))


def _alike(block: Block, count: int) -> Iterator[Rows]:
    """The columns as arrays, in groups of rows that agree in shape and dtype."""
    whole = {n: as_array(c) for n, c in block.columns.items() if isinstance(c, np.ndarray)}
    listed = {n: c for n, c in block.columns.items() if isinstance(c, list)}
    if not listed:
        places = np.delete(np.arange(count), list(block.errors))
        if len(places):
            yield Rows(places, {n: a[places] if block.errors else a for n, a in whole.items()})
        return
    groups: dict[object, dict[int, list[Array]]] = defaultdict(dict)
    for place in (place for place in range(count) if place not in block.errors):
        try:
            values = [_value(name, column[place]) for name, column in listed.items()]
        except Malformed as error:
            block.errors[place] = str(error)
        else:
            groups[tuple((value.shape, value.dtype) for value in values)][place] = values
    for group in groups.values():
        places, stacked = np.array(list(group)), map(np.stack, zip(*group.values(), strict=True))
        yield Rows(
            places,
            {n: a[places] for n, a in whole.items()} | dict(zip(listed, stacked, strict=True)),
        )


def _value(column: str, value: object) -> Array:
    if value is None:
        raise Malformed(f"it has no value in column {brief(column)}")
    try:
        return as_array(value)
    except Malformed as error:
        raise Malformed(f"column {brief(column)}: {error}") from None


def _shaped(name: str, parts: list[Array], spec: TensorSpec) -> Array:
    """Columns side by side. A flat row takes the input's shape, if it has that many values."""
    rows, array = len(parts[0]), parts[0]
    if len(parts) > 1:
        if len({part.dtype.hasobject for part in parts}) > 1:
            raise Malformed(
                f"the columns for {name!r} mix text and numbers; pass --columns or --key"
            )
        array = np.concatenate([part.reshape(rows, part.size // rows) for part in parts], axis=1)
    if spec.dtype.startswith("float") and array.dtype.kind in "iuf":
        with np.errstate(over="ignore"):
            narrow = array.astype(spec.dtype, copy=False)
        # An overflow is left for the worker, which names the row's value.
        array = array.astype(float) if narrow is not array and np.isinf(narrow).any() else narrow
    wanted, given = row_shape(spec), array.shape[1:]
    if wanted is None:
        return array
    sizes = [size or 0 for size in wanted]
    if (
        all(sizes)
        and math.prod(given) == math.prod(sizes)
        and (len(given) <= 1 or _squeezed(given) == _squeezed(sizes))
    ):
        return array.reshape(rows, *sizes)
    if not given and wanted == (None,):
        return array[:, None]
    if len(given) != len(wanted) or any(w and g > w for g, w in zip(given, wanted, strict=True)):
        raise Malformed(
            f"a row has shape {format_shape(given)}, and {name!r} takes {format_shape(wanted)}"
        )
    return array


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
