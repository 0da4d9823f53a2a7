"""Checking one request's inputs against a signature, and bringing them into its form."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from tensorq_broker.errors import Malformed, brief
from tensorq_broker.wire import codec, json_codec
from tensorq_broker.wire.casting import cast_array
from tensorq_broker.wire.layouts import Layout, known_layout
from tensorq_broker.wire.signatures import Signature, TensorSpec, format_shape
from tensorq_broker.wire.tensors import BARE, Array, Ragged, Tensor, Tensors, map_values

from ..model.rows import row_count
from .padding import Padding

_Value = TypeVar("_Value")

_MAX_KNOWN = 256
_MAX_JOINED_BYTES = 2**16  # Copying a larger payload costs more than checking it alone.
_MAX_EMPTY_ROWS = 4096  # They cost no bytes, and each takes its place in a step.


class Form(NamedTuple):
    rows: int
    shapes: Hashable | None  # Equal for requests that can merge; None for one that cannot.
    is_one_row: bool  # It came without the first axis, and its outputs go back without it.


class Fitter:
    def __init__(self, model: str, signature: Signature, padding: Padding) -> None:
        self._model = model
        self._specs = signature.inputs
        self._padding = padding
        # For layouts that were checked: the inputs' names, and the form.
        self._known: dict[Layout, tuple[list[str], Form]] = {}

    def fit_payload(self, payload: bytes) -> tuple[Tensors, Form]:
        layout = known_layout(payload)
        if layout and (known := self._known.get(layout)):
            names, form = known
            arrays = layout.read(payload).values()
            return self._cast(names, [a[None] for a in arrays] if form.is_one_row else arrays), form
        given = codec.decode(payload)
        inputs, form = self.fit(given)
        is_plain = len(inputs) == len(given) and Ragged not in map(type, inputs.values())
        if is_plain and (layout := known_layout(payload)):
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            self._known[layout] = (list(inputs), form)
        return inputs, form

    def fit_alike(self, payloads: Sequence[bytes]) -> Tensors | None:
        """The rows of payloads of one size; or `None`, unless `fit_payload` has had their like."""
        layout = known_layout(payloads[0])
        if not (layout and (known := self._known.get(layout))) or layout.size > _MAX_JOINED_BYTES:
            return None
        if not (stack := layout.stack(b"".join(payloads))):
            return None
        names, form = known
        if form.is_one_row:
            return self._cast(names, stack.values())
        return self._cast(names, [a.reshape(-1, *a.shape[2:]) for a in stack.values()])

    def fit_json(self, text: bytes) -> tuple[Tensors, Form]:
        """JSON has no dtypes, so its numbers are read straight into the signature's."""
        values = self._named(json_codec.by_name(json_codec.parse(text, exact=True)))
        return self.fit(
            {n: json_codec.as_tensor(n, v, self._specs[n].dtype) for n, v in values.items()}
        )

    def fit(self, given: Mapping[str, Tensor], from_json: bool = False) -> tuple[Tensors, Form]:
        given = self._named(given)
        is_one_row = bool(given) and all(_lacks_rows(t, self._specs[n]) for n, t in given.items())
        inputs: Tensors = {}
        for name, tensor in given.items():
            spec = self._specs[name]
            shaped = self._shaped(name, tensor, is_one_row)
            inputs[name] = _cast(name, shaped, spec)
        if self._padding.mask and self._padding.mask not in inputs:
            inputs[self._padding.mask] = self._ones(self._padding.mask, inputs)
        if len({inputs[name].shape[1] for name in self._padding.fills}) > 1:
            raise Malformed(f"{sorted(self._padding.fills)} must have the same length along axis 1")
        return inputs, self._form(inputs, is_one_row)

    def _cast(self, names: list[str], arrays: Iterable[Array]) -> Tensors:
        specs = self._specs
        return {n: cast_array(n, a, specs[n].dtype) for n, a in zip(names, arrays, strict=True)}

    def _named(self, given: Mapping[str, _Value]) -> Mapping[str, _Value]:
        required = [name for name in self._specs if name != self._padding.mask]
        if BARE in given and len(given) == len(required) == 1:
            return {required[0]: given[BARE]}
        if not set(required) <= given.keys() <= self._specs.keys():
            has = (
                "one unnamed tensor" if BARE in given else f"the inputs {brief(sorted(given), 200)}"
            )
            raise Malformed(f"the request has {has}; {self._model} takes {sorted(self._specs)}")
        return given

    def _shaped(self, name: str, tensor: Tensor, is_one_row: bool) -> Tensor:
        spec, given_shape = self._specs[name], tensor.shape
        if isinstance(tensor, Ragged):
            if not spec.ragged:
                raise Malformed(f"{brief(name)} has rows of different lengths; {self._takes(name)}")
        else:
            tensor = tensor[None] if is_one_row else tensor
            if spec.ragged and tensor.ndim >= 2:
                tensor = _as_ragged(tensor)
        if spec.shape is None:
            return tensor
        shape = list(tensor.shape)
        if name in self._padding.fills and len(shape) > 1 and spec.shape[1]:
            shape[1] = max(shape[1] or 0, spec.shape[1])  # Padding makes up the rest.
        fits = (wanted in (None, size) for size, wanted in zip(shape, spec.shape, strict=False))
        if len(shape) != len(spec.shape) or not all(fits):
            raise Malformed(
                f"{brief(name)} has shape {format_shape(given_shape)}; {self._takes(name)}"
            )
        return tensor

    def _takes(self, name: str) -> str:
        return f"{self._model} takes {self._specs[name]}"

    def _ones(self, mask: str, inputs: Tensors) -> Tensor:
        spec = self._specs[mask]
        like = next((name for name in (*self._padding.fills, *self._specs) if name in inputs), None)
        if like is None or isinstance(model := inputs[like], Ragged):
            raise Malformed(f"the request needs the input {brief(mask)}")
        ones = np.ones(model.shape[: len(spec.shape or model.shape)], bool)
        return _cast(mask, self._shaped(mask, ones, is_one_row=False), spec)

    def _form(self, inputs: Tensors, is_one_row: bool) -> Form:
        counts = {row_count(tensor) for tensor in inputs.values()}
        rows = counts.pop() if len(counts) == 1 else None
        if not rows:  # No rows, or inputs that disagree on them: it runs whole.
            return Form(1 if rows is None else 0, None, is_one_row)
        if rows > _MAX_EMPTY_ROWS and all(0 in tensor.shape for tensor in inputs.values()):
            raise Malformed(f"it has {rows:,} empty rows; the limit is {_MAX_EMPTY_ROWS:,}")
        fills = self._padding.fills
        shapes = tuple(inputs[name].shape[2 if name in fills else 1 :] for name in self._specs)
        return Form(rows, shapes, is_one_row)


def _lacks_rows(tensor: Tensor, spec: TensorSpec) -> bool:
    is_dense = not isinstance(tensor, Ragged)
    return is_dense and spec.has_free_rows and len(tensor.shape) == len(spec.shape or ()) - 1


def _as_ragged(array: Array) -> Ragged:
    rows, length, *rest = array.shape
    return Ragged(array.reshape(rows * length, *rest), np.arange(rows + 1) * length)


def _cast(name: str, tensor: Tensor, spec: TensorSpec) -> Tensor:
    return map_values(partial(cast_array, name, dtype=spec.dtype), tensor)
