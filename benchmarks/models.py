"""The benchmark's models, each exported with a pool of inputs and their right answers."""

import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / ".tools" / "bench"
WORDS = [f"word{number}" for number in range(5000)]


@dataclass
class Workload:
    name: str
    shape: tuple
    batch: int
    pool: int  # Distinct inputs; more than are ever in flight, so crossed answers show.

    @cached_property
    def path(self):
        path = FOLDER / self.name
        if not (path / "answers.npy").exists():
            command = [sys.executable, "-m", "benchmarks.models", self.name]
            subprocess.run(command, check=True, capture_output=True)
        return path

    @cached_property
    def inputs(self):
        random = np.random.default_rng(0)
        if self.shape:
            return random.random((self.pool, *self.shape), np.float32)
        texts = [" ".join(random.choice(WORDS, random.integers(3, 13))) for _ in range(self.pool)]
        return np.array(texts, object)

    def check(self, answers):
        """`answers[i]` is for input `i % pool`."""
        right = np.load(self.path / "answers.npy")
        expected = right[np.arange(len(answers)) % self.pool]
        np.testing.assert_allclose(np.asarray(answers), expected, atol=1e-4 * np.abs(right).max())


MLP = Workload("mlp", (64,), batch=128, pool=4099)
LENET = Workload("lenet", (28, 28, 1), batch=64, pool=1031)
TEXT = Workload("text", (), batch=128, pool=4099)  # 3 to 12 words.
MOBILENET = Workload("mobilenet", (224, 224, 3), batch=8, pool=67)
WORKLOADS = {each.name: each for each in (MLP, LENET, TEXT, MOBILENET)}


def load_bare(path):
    """The model as a function of one array, traced once. The peers call it this way too."""
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    (spec,) = loaded.signatures["serving_default"].structured_input_signature[1].values()
    function = tf.function(lambda x: tf.nest.flatten(loaded.serve(x))[0])
    call = function.get_concrete_function(spec)
    return lambda rows: call(tf.constant(rows)).numpy()


def _build(workload):
    import keras

    from examples import lenet

    keras.utils.set_random_seed(0)
    if workload.name == "lenet":
        return lenet.build()
    if workload.name == "mlp":
        dense = [keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10)]
        return keras.Sequential([keras.Input(workload.shape), *dense])
    if workload.name == "text":
        layers = [
            keras.layers.TextVectorization(vocabulary=WORDS, output_sequence_length=12),
            keras.layers.Embedding(len(WORDS) + 2, 32),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(4),
        ]
        return keras.Sequential([keras.Input((), dtype="string"), *layers])
    model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    # Untrained, its activations vanish and all answers are alike. One pass sets its statistics.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(workload.inputs[:16], training=True)
    return model


def _export(workload):
    path = FOLDER / workload.name
    _build(workload).export(str(path), verbose=False)
    bare, chunks = load_bare(path), np.array_split(workload.inputs, workload.pool // workload.batch)
    np.save(path / "answers.npy", np.concatenate([bare(chunk) for chunk in chunks]))


if __name__ == "__main__":
    _export(WORKLOADS[sys.argv[1]])
