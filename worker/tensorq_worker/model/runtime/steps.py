"""One signature as a single traced function over all replicas, and the way to call it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tensorq_broker.wire.tensors import Array

from .copies import Copy
from .devices import HOST, Devices
from .metagraph import Wiring

# Takes each replica's inputs and, if there are several replicas, a flag for each that says whether
# it is to run. Returns all of their outputs.
Traced = Callable[[list[Array]], Sequence[tf.Tensor]]


def trace(devices: Devices, copies: list[Copy], wiring: Wiring, xla: bool) -> Traced:
    """Trace the signature once, with its free axes left free, so that no request retraces it."""
    calls = [copy.bind(wiring) for copy in copies]
    if xla:
        calls = [tf.function(call, jit_compile=True, autograph=False) for call in calls]
    strategy, width = devices.strategy, len(wiring.inputs)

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
    function = tf.function(step, autograph=False).get_concrete_function(*specs)
    if wiring.is_small and devices.names == ("cpu:0",):
        return _as_one_op(function)

    def call(arrays: list[Array]) -> Sequence[tf.Tensor]:
        # The default device is the first GPU, and every replica's rows would pass through it.
        with tf.device(HOST):
            return list(tf.nest.flatten(function(*map(tf.constant, arrays))))

    return call


def _as_one_op(function: Any) -> Traced:
    """A plain call spends longer on its arguments than a small model does on its rows.

    Not for a large graph: the op runs its nodes one after another, and TensorFlow keeps the graph
    for as long as the process lives. Nor for other devices: it brings all its inputs to its own.
    """
    function.add_to_graph()
    op = tf.raw_ops.StatefulPartitionedCall
    captured, dtypes = function.captured_inputs, [output.dtype for output in function.outputs]
    # Through `function`, not a copy of its name: TensorFlow forgets one that nothing refers to.
    return lambda arrays: op(args=[*arrays, *captured], Tout=dtypes, f=function.name.decode())
