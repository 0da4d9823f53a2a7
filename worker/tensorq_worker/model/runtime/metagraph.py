"""Choosing a SavedModel's graph, and reading its signatures from the SignatureDefs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from tensorq_broker.wire.signatures import Shape, Signature, TensorSpec
from tensorq_broker.wire.tensors import DTYPES

from ..protocol import LoadError
from .errors import summary
from .graph import Graph, is_plain, missing_kernel, node_name, writes_state

_SMALL_GRAPH_BYTES = 2**17  # With its constants, but not its variables.
_RAGGED_SPEC = 3  # TypeSpecProto.RAGGED_TENSOR_SPEC
_SERVED_AS = {"string": "bytes", "bfloat16": "float32"}


class Port(NamedTuple):
    """One plain tensor of the graph. A ragged input or output has two: values, then row splits."""

    key: str
    tensor: str
    dtype: tf.DType
    shape: Shape | None


@dataclass(frozen=True)
class Wiring:
    """A signature as users see it, and its ports in the same order."""

    name: str
    signature: Signature
    inputs: list[Port]
    outputs: list[Port]
    is_small: bool  # The whole model's graph is.
    is_plain: bool  # Plain ops only, on float rows of one shape.

    @cached_property
    def input_dtypes(self) -> list[np.dtype[Any]]:
        return [np.dtype(port.dtype.as_numpy_dtype) for port in self.inputs]


class _Unservable(Exception):
    pass


class MetaGraph:
    def __init__(self, path: Path) -> None:
        if not any((path / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")):
            raise LoadError("it has no saved_model.pb")
        try:
            self.loader = loader_impl.SavedModelLoader(str(path))
        except Exception as error:
            raise LoadError(f"its saved_model.pb cannot be read: {summary(error)}") from None
        self.path = path
        self.proto = _choose(self.loader.saved_model.meta_graphs)
        self.tags = list(self.proto.meta_info_def.tags)
        self.graph = Graph(self.proto.graph_def)
        if unknown := self.graph.unknown_ops():
            raise LoadError(f"it needs the custom op {', '.join(unknown)}, which TensorFlow lacks")
        self.is_object_based = self.proto.HasField("object_graph_def")
        self._is_small = self.proto.graph_def.ByteSize() <= _SMALL_GRAPH_BYTES
        self.wirings: dict[str, Wiring] = {}
        self.skipped: dict[str, str] = {}
        self.writes_state = self.has_pinned_devices = False
        for name, definition in sorted(self.proto.signature_def.items()):
            if not name.startswith("__saved_model"):
                self._read(name, definition)
        if not self.wirings:
            why = [f"signature {name!r}: {reason}" for name, reason in self.skipped.items()]
            untagged = (
                "" if "serve" in self.tags else f"it has the tag {','.join(self.tags)}, not serve; "
            )
            raise LoadError(
                untagged + (why[0] if why else "it has no signature; export it with one")
            )

    def _read(self, name: str, definition: Any) -> None:
        try:
            inputs = dict(self._ports("input", definition.inputs))
            outputs = dict(self._ports("output", definition.outputs))
            inputs = self._pair_ragged(inputs, any(len(ports) > 1 for ports in outputs.values()))
            fed, fetched = (list(chain(*side.values())) for side in (inputs, outputs))
            nodes = self.graph.needed_for([p.tensor for p in fetched], [p.tensor for p in fed])
            if reason := missing_kernel(nodes) or (not outputs and "it has no outputs"):
                raise _Unservable(reason)
        except _Unservable as reason:
            self.skipped[name] = str(reason)
            return
        self.wirings[name] = Wiring(
            name,
            Signature(_specs(inputs), _specs(outputs)),
            fed,
            fetched,
            is_small=self._is_small,
            is_plain=is_plain(nodes) and all(map(_is_float_rows, fed)),
        )
        self.writes_state |= writes_state(nodes)
        self.has_pinned_devices |= any(node.device for node in nodes)

    def _ports(self, side: str, infos: Mapping[str, Any]) -> Iterator[tuple[str, list[Port]]]:
        for key, info in sorted(infos.items()):
            composite = info.composite_tensor
            if info.name:
                parts = [info]
            elif (
                composite.type_spec.type_spec_class == _RAGGED_SPEC
                and len(composite.components) == 2
            ):
                parts = composite.components
            else:
                kind = (
                    "sparse" if info.HasField("coo_sparse") else "neither dense nor singly ragged"
                )
                raise _Unservable(f"{side} {key!r} is {kind}, which the format cannot carry")
            ports = [
                Port(key, p.name, tf.as_dtype(p.dtype).base_dtype, self._shape(p)) for p in parts
            ]
            if _SERVED_AS.get(ports[0].dtype.name, ports[0].dtype.name) not in DTYPES:
                raise _Unservable(
                    f"{side} {key!r} is {ports[0].dtype.name}, which the format lacks"
                )
            yield key, ports

    def _shape(self, info: Any) -> Shape | None:
        declared = _as_shape(info.tensor_shape)
        if declared or self.is_object_based:
            return declared
        # Old exporters left the shape out, which reads as a scalar. The graph knows better.
        node, index = (
            self.graph.nodes.get(node_name(info.name)),
            int(info.name.partition(":")[2] or 0),
        )
        if node is not None and "_output_shapes" in node.attr:
            return _as_shape(node.attr["_output_shapes"].list.shape[index])
        if node is not None and node.op == "Placeholder" and "shape" in node.attr:
            return _as_shape(node.attr["shape"].shape) or None
        return None

    def _pair_ragged(
        self, inputs: dict[str, list[Port]], gives_ragged: bool
    ) -> dict[str, list[Port]]:
        """A ragged input `x` is exported as plain `x` and `x_1`, with nothing to say so."""
        for key in sorted(inputs, key=_numbered):
            stem, number = _numbered(key)
            partner = next((k for k in (f"{key}_1", f"{stem}_{number + 1}") if k in inputs), None)
            if (
                key in inputs
                and partner
                and self._is_pair(inputs[key][0], inputs[partner][0], gives_ragged)
            ):
                inputs[key] += inputs.pop(partner)
        return inputs

    def _is_pair(self, values: Port, splits: Port, gives_ragged: bool) -> bool:
        """Whether the graph uses `splits` as row splits, or a saved function takes such a pair."""
        if splits.shape != (None,) or splits.dtype not in (tf.int32, tf.int64) or not values.shape:
            return False
        readers = [f"{node.name} {node.op}" for node in self.graph.readers_of(splits.tensor)]
        if not readers and gives_ragged:
            return True
        is_read_as_splits = any(re.search(r"Ragged(?!From|Range)", reader) for reader in readers)
        return is_read_as_splits or (values.dtype, values.shape) in _ragged_arguments(self.proto)


def _is_float_rows(port: Port) -> bool:
    return port.dtype == tf.float32 and port.shape is not None and None not in port.shape[1:]


def _ragged_arguments(meta_graph: Any) -> Iterator[tuple[tf.DType, Shape | None]]:
    """The dtype and shape of the values, for each ragged argument of a saved function."""
    functions = meta_graph.object_graph_def.concrete_functions.values()
    pending = [function.canonicalized_input_signature for function in functions]
    for value in pending:  # Grows as it goes.
        pending += (*value.tuple_value.values, *value.list_value.values)
        pending += value.dict_value.fields.values()
        pending += (pair.value for pair in value.named_tuple_value.values)
        if value.type_spec_value.type_spec_class == _RAGGED_SPEC:
            shape, dtype, rank, _ = value.type_spec_value.type_state.tuple_value.values
            whole = _as_shape(shape.tensor_shape_value)
            if rank.int64_value == 1:
                yield tf.as_dtype(dtype.tensor_dtype_value), whole and (None, *whole[2:])


def _choose(graphs: Any) -> Any:
    if not graphs:
        raise LoadError("its saved_model.pb holds no graph")
    for_serving = [graph for graph in graphs if "serve" in graph.meta_info_def.tags]
    if for_serving or len(graphs) == 1:
        return min(for_serving or graphs, key=lambda graph: len(graph.meta_info_def.tags))
    tags = [",".join(graph.meta_info_def.tags) for graph in graphs]
    raise LoadError(f"none of its graphs has the tag serve; their tags are {tags}")


def _specs(ports: dict[str, list[Port]]) -> dict[str, TensorSpec]:
    specs = {}
    for key, (values, *splits) in ports.items():
        shape = (None, *values.shape) if splits and values.shape else values.shape
        specs[key] = TensorSpec(
            _SERVED_AS.get(values.dtype.name, values.dtype.name), shape, bool(splits)
        )
    return specs


def _as_shape(proto: Any) -> Shape | None:
    return None if proto.unknown_rank else tuple(d.size if d.size >= 0 else None for d in proto.dim)


def _numbered(key: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.*)_([0-9]+)", key)
    return (match[1], int(match[2])) if match else (key, 0)
