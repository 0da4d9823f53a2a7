"""The devices of this process, and the strategy over them."""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from ...config.settings import Settings
from ..protocol import LoadError


@dataclass(frozen=True)
class Devices:
    names: tuple[str, ...]
    strategy: tf.distribute.Strategy
    session_config: tf.compat.v1.ConfigProto

    def first(self, count: int) -> "Devices":
        return Devices(self.names[:count], _strategy(self.names[:count]), self.session_config)


def choose(wanted: Sequence[str], gpus: int) -> tuple[str, ...]:
    if not wanted:
        return tuple(f"gpu:{index}" for index in range(gpus)) or ("cpu:0",)
    for name in wanted:
        if name.startswith("gpu") and _index(name) >= gpus:
            hint = "" if gpus else "; check the driver, and that the `gpu` extra is installed"
            raise LoadError(f"--devices asks for {name}, but TensorFlow sees {gpus} GPU(s){hint}")
    return tuple(wanted)


def set_up(settings: Settings) -> Devices:
    gpus = tf.config.list_physical_devices("GPU")
    names = choose(settings.devices, len(gpus))
    tf.config.threading.set_intra_op_parallelism_threads(settings.threads)
    tf.config.set_soft_device_placement(True)
    config = tf.compat.v1.ConfigProto(
        allow_soft_placement=True,
        intra_op_parallelism_threads=settings.threads,
        # A session is called from TensorFlow's own pool. Sharing that pool could deadlock.
        use_per_session_threads=True,
    )
    if names[0].startswith("gpu"):
        config.gpu_options.allow_growth = True
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    else:
        cpus = 1 + max(map(_index, names))
        config.device_count.update({"CPU": cpus, "GPU": 0})
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * cpus,
        )
    return Devices(names, _strategy(names), config)


def _strategy(names: Sequence[str]) -> tf.distribute.Strategy:
    if len(names) == 1:
        return tf.distribute.OneDeviceStrategy(f"/{names[0]}")
    return tf.distribute.MirroredStrategy([f"/{name}" for name in names])


def _index(name: str) -> int:
    return int(name.partition(":")[2])
