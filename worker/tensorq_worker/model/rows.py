"""Cutting and joining tensors along their first axis, dense or ragged."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from tensorq_broker.wire.tensors import Array, Ragged, Tensor, Tensors


def row_count(tensor: Tensor) -> int | None:
    return tensor.shape[0] if tensor.shape else None


def count_rows(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))


def cut(tensors: Tensors, start: int, stop: int) -> Tensors:
    return {
        name: _cut_ragged(tensor, start, stop) if isinstance(tensor, Ragged) else tensor[start:stop]
        for name, tensor in tensors.items()
    }


def join(parts: Sequence[Tensors]) -> Tensors:
    if len(parts) == 1:
        return parts[0]
    joined: Tensors = {}
    for name, first in parts[0].items():
        tensors = [part[name] for part in parts]
        if isinstance(first, Ragged):
            joined[name] = _join_ragged(cast(list[Ragged], tensors))
        else:
            joined[name] = np.concatenate(cast(list[Array], tensors))
    return joined


def fill_to(tensors: Tensors, rows: int) -> Tensors:
    """Repeat the rows until there are `rows` of them. Unlike zeros, they are valid input."""
    count = count_rows(tensors)
    if count == rows:
        return tensors
    return cut(join([tensors] * -(-rows // count)), 0, rows)


def even_spans(rows: int, parts: int) -> list[tuple[int, int]]:
    """At most `parts` spans that cover `rows`: none empty, and differing by at most one row."""
    size, extra = divmod(rows, parts)
    sizes = [size + (part < extra) for part in range(min(parts, rows))]
    return list(pairwise([0, *accumulate(sizes)]))


def _cut_ragged(tensor: Ragged, start: int, stop: int) -> Ragged:
    splits = tensor.row_splits[start : stop + 1]
    return Ragged(tensor.values[splits[0] : splits[-1]], splits - splits[0])


def _join_ragged(tensors: list[Ragged]) -> Ragged:
    lengths = np.concatenate([[0], *(np.diff(tensor.row_splits) for tensor in tensors)])
    return Ragged(np.concatenate([tensor.values for tensor in tensors]), np.cumsum(lengths))
