"""A folder of JPEGs, scored in bulk by a model that decodes them itself.

    python examples/jpeg_folder.py models/colours photos
    tensorq dev models/colours
    tensorq bulk run colours photos scores --files --flat --local
    tensorq bulk export scores scores.csv

One of the photos is cut short. Its row gets an error, and the others are scored.
"""

import sys
from pathlib import Path

import tensorflow as tf

NAMES = ["red", "green", "blue"]


class Colours(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def __call__(self, jpeg):
        def mean_colour(one):
            return tf.reduce_mean(tf.cast(tf.io.decode_jpeg(one, 3), tf.float32), axis=[0, 1])

        means = tf.map_fn(mean_colour, jpeg, fn_output_signature=tf.TensorSpec([3], tf.float32))
        return {"means": means, "colour": tf.gather(NAMES, tf.argmax(means, axis=1))}


def export(folder):
    model = Colours()
    tf.saved_model.save(model, f"{folder}/1", signatures=model.__call__)


def make_photos(folder, count=12):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for n in range(count):
        pixels = tf.ones([16 + n, 24, 1]) * tf.one_hot(n % 3, 3) * (100 + 10 * n)
        jpeg = tf.io.encode_jpeg(tf.cast(pixels, tf.uint8)).numpy()
        Path(folder, f"{n:02}.jpg").write_bytes(jpeg[:50] if n == 7 else jpeg)


if __name__ == "__main__":
    export(sys.argv[1])
    make_photos(sys.argv[2])
