"""A SavedModel, with one copy on each device, run under a tf.distribute strategy."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tensorq_broker.signatures import Signature
from tensorq_broker.tensors import DTYPES, Ragged, Tensors

from .. import log
from ..model import LoadError
from ..settings import Settings
from .copies import Call, Copy, GraphCopy, ObjectCopy
from .devices import Devices
from .errors import step_error, summary
from .metagraph import MetaGraph, Wiring
from .warmup_requests import read_warmup_requests


class SavedModel:
    def __init__(self, path: Path, settings: Settings, devices: Devices) -> None:
        meta = MetaGraph(path)
        devices = devices.first(1) if meta.writes_state else devices
        self.signatures: dict[str, Signature] = {n: w.signature for n, w in meta.wirings.items()}
        self.devices = devices.names
        self.writes_state = meta.writes_state
        self._path = path
        self._wirings = meta.wirings
        # The steps refer to the copies' variables only weakly.
        self._copies, self._steps = _load(meta, devices, settings.xla)
        for name, reason in meta.skipped.items():
            log.warning("signature_skipped", signature=name, cause=reason)

    def examples(self) -> Sequence[tuple[str, Tensors]]:
        return read_warmup_requests(self._path)

    def run(self, signature: str, shares: Sequence[Tensors | None]) -> list[Tensors | None]:
        wiring = self._wirings[signature]
        try:
            fed = [None if share is None else list(_feed(wiring, share)) for share in shares]
            # A resting replica must be fed something, and never looks at it.
            spare = next(tensors for tensors in fed if tensors is not None)
            arguments = [t for tensors in fed for t in (spare if tensors is None else tensors)]
            if len(shares) > 1:
                arguments.append(tf.constant([share is not None for share in shares]))
            outputs = self._steps[signature](*arguments)
            return [
                None if share is None else _collect(wiring, iter(tensors))
                for share, tensors in zip(shares, outputs, strict=True)
            ]
        except (tf.errors.OpError, MemoryError, ValueError) as error:
            raise step_error(error) from None


def _load(meta: MetaGraph, devices: Devices, xla: bool) -> tuple[list[Copy], dict[str, Any]]:
    _check_assets(meta)
    ways: list[Callable[[str], Copy]] = []
    if meta.is_object_based and not meta.has_pinned_devices:
        ways.append(partial(ObjectCopy, meta, xla=xla))
    if not xla:
        ways.append(partial(GraphCopy, meta, config=devices.session_config))
    cause = "it needs the graph loader, which has no XLA; turn xla off"
    for way in ways:
        try:
            copies = [way(f"/{name}") for name in devices.names]
            return copies, {
                name: _trace(devices.strategy, [copy.bind(name, wiring) for copy in copies], wiring)
                for name, wiring in meta.wirings.items()
            }
        except Exception as error:  # The loaders raise nearly every kind.
            cause = summary(error)
    raise LoadError(cause)


def _check_assets(meta: MetaGraph) -> None:
    for asset in meta.proto.asset_file_def:
        if not (meta.path / "assets" / asset.filename).exists():
            raise LoadError(f"its asset {asset.filename!r} is missing")


def _trace(strategy: tf.distribute.Strategy, calls: list[Call], wiring: Wiring) -> Any:
    """One function for all shapes. It takes each replica's inputs, then which are to run."""
    width = len(wiring.inputs)

    def step(*arguments: tf.Tensor) -> list[list[tf.Tensor]]:
        def on_replica() -> list[tf.Tensor]:
            context = tf.distribute.get_replica_context()
            replica = int(tf.get_static_value(context.replica_id_in_sync_group))
            call = partial(calls[replica], *arguments[replica * width : (replica + 1) * width])
            if len(calls) == 1:
                return call()
            # Not every model accepts an empty share, so a replica with none does not run.
            nothing = [tf.zeros([0], port.dtype) for port in wiring.outputs]
            return list(tf.nest.flatten(tf.cond(arguments[-1][replica], call, lambda: nothing)))

        return list(strategy.experimental_local_results(strategy.run(on_replica)))

    specs = [tf.TensorSpec(port.shape, port.dtype) for port in wiring.inputs] * len(calls)
    if len(calls) > 1:
        specs.append(tf.TensorSpec([len(calls)], tf.bool))
    return tf.function(step, autograph=False).get_concrete_function(*specs)


def _feed(wiring: Wiring, inputs: Tensors) -> Iterator[tf.Tensor]:
    ports = iter(wiring.inputs)
    for name in wiring.signature.inputs:
        tensor = inputs[name]
        for array in (
            (tensor.values, tensor.row_splits) if isinstance(tensor, Ragged) else (tensor,)
        ):
            dtype = next(ports).dtype
            yield tf.constant(array.astype(dtype.as_numpy_dtype, copy=False), dtype)


def _collect(wiring: Wiring, tensors: Iterator[tf.Tensor]) -> Tensors:
    outputs: Tensors = {}
    for name, spec in wiring.signature.outputs.items():
        values = np.asarray(next(tensors).numpy(), DTYPES[spec.dtype])
        outputs[name] = Ragged(values, next(tensors).numpy()) if spec.ragged else values
    return outputs
