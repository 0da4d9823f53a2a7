"""Opt-in padding along axis 1, so that requests of different lengths can share a step."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from tensorq_broker.errors import Malformed
from tensorq_broker.wire.signatures import Signature, TensorSpec
from tensorq_broker.wire.tensors import Array, Tensors, as_array

from ..config.settings import CONFIG_FILE, Settings
from ..model.protocol import LoadError


class Padding:
    """What `tensorq.toml` says of padding, as far as it concerns one signature."""

    def __init__(self, signature: Signature, settings: Settings) -> None:
        inputs = signature.inputs
        self.mask = settings.mask if settings.mask in inputs else None
        fills = {name: fill for name, fill in settings.pad.items() if name in inputs}
        if fills and self.mask:
            fills.setdefault(self.mask, 0)
        self.fills = {name: _fill(name, fill, inputs[name]) for name, fill in fills.items()}
        self.trimmed = [name for name in settings.trim if name in signature.outputs and fills]
        self._multiple = settings.pad_multiple
        fixed = [shape[1] for name in fills if (shape := inputs[name].shape) and shape[1]]
        self.fixed_length = min(fixed, default=None)

    def length_of(self, inputs: Tensors) -> int:
        return cast(int, inputs[next(iter(self.fills))].shape[1])

    def pad(self, requests: Sequence[Tensors]) -> list[Tensors]:
        longest = max(self.length_of(inputs) for inputs in requests)
        length = self.fixed_length or -(-longest // self._multiple) * self._multiple
        return [
            inputs | {n: _padded(cast(Array, inputs[n]), length, f) for n, f in self.fills.items()}
            for inputs in requests
        ]

    def trim(self, outputs: Tensors, inputs: Tensors) -> Tensors:
        length = self.length_of(inputs)
        return outputs | {name: cast(Array, outputs[name])[:, :length] for name in self.trimmed}


def check_padding(signatures: Mapping[str, Signature], settings: Settings) -> None:
    inputs = {name for signature in signatures.values() for name in signature.inputs}
    outputs = [item for signature in signatures.values() for item in signature.outputs.items()]
    for name in {*settings.pad, *filter(None, [settings.mask])} - inputs:
        raise LoadError(f"{CONFIG_FILE} names the input {name!r}; the model has {sorted(inputs)}")
    for name in settings.trim:
        specs = [spec for output, spec in outputs if output == name]
        if not specs or not all(_has_axis_1(spec) or spec.shape is None for spec in specs):
            raise LoadError(
                f"{CONFIG_FILE} trims {name!r}, which is no dense output with an axis 1"
            )
    if settings.trim and not settings.pad:
        raise LoadError(f"{CONFIG_FILE} has trim but no pad")


def _has_axis_1(spec: TensorSpec) -> bool:
    return not (spec.ragged or spec.sparse) and spec.shape is not None and len(spec.shape) >= 2


def _fill(name: str, fill: object, spec: TensorSpec) -> Array:
    if not _has_axis_1(spec):
        raise LoadError(f"{CONFIG_FILE} pads {name!r}, which is {spec}: not dense with an axis 1")
    try:
        return as_array(fill, spec.declared_dtype)
    except Malformed as error:
        raise LoadError(
            f"{CONFIG_FILE} has a fill value for {name!r} that does not fit: {error}"
        ) from None


def _padded(array: Array, length: int, fill: Array) -> Array:
    if array.shape[1] == length:
        return array
    padded = np.empty((len(array), length, *array.shape[2:]), array.dtype)
    padded[:, : array.shape[1]] = array
    padded[:, array.shape[1] :] = fill
    return padded
