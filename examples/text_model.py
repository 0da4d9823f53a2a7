"""A text model whose requests have different lengths, and still share steps.

    python examples/text_model.py models/text
    tensorq dev models/text

    client.predict("text", [4, 8, 15])["states"]    # shape (3, 8): trimmed to the request's length

The mask keeps padding out of the answers. A request that leaves it out gets all ones.
"""

import sys
from pathlib import Path

import tensorflow as tf

CONFIG = """\
pad = {input_ids = 0, mask = 0}
pad_multiple = 8
mask = "mask"
trim = ["states"]
"""


class Encoder(tf.Module):
    def __init__(self, vocabulary=1000, width=8):
        self.embeddings = tf.Variable(tf.random.stateless_normal([vocabulary, width], seed=[1, 2]))

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)] * 2)
    def __call__(self, input_ids, mask):
        words = tf.gather(self.embeddings, input_ids)
        weights = tf.cast(mask, tf.float32)
        attention = words @ tf.transpose(words, [0, 2, 1]) - 1e9 * (1 - weights[:, None, :])
        states = tf.nn.softmax(attention) @ words
        total = tf.reduce_sum(states * weights[:, :, None], axis=1)
        return {"states": states, "pooled": total / tf.reduce_sum(weights, axis=1, keepdims=True)}


def export(folder):
    encoder = Encoder()
    tf.saved_model.save(encoder, f"{folder}/1", signatures=encoder.__call__)
    Path(folder, "tensorq.toml").write_text(CONFIG)


if __name__ == "__main__":
    export(sys.argv[1])
