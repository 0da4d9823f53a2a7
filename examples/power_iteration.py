"""Power iteration on A = [[3, 2], [-1, 0]], with each multiplication as a request.

    python examples/power_iteration.py export models/power
    tensorq dev models/power
    python examples/power_iteration.py run

The input has the fixed shape (2, 1), so requests run one at a time, with nothing to configure.
"""

import asyncio
import sys

import numpy as np

import tensorq


def export(folder):
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([2, 1], tf.float32)])
    def multiply(x):
        y = tf.constant([[3.0, 2.0], [-1.0, 0.0]]) @ x
        return {"y": y, "y_normalized": y / tf.norm(y)}

    tf.saved_model.save(tf.Module(), f"{folder}/1", signatures=multiply)


async def chain(client, x, steps):
    for _ in range(steps):
        result = await client.predict("power", x)
        eigenvalue = (x.T @ result["y"] / (x.T @ x)).item()
        x = result["y_normalized"]
    return eigenvalue


async def eigenvalues(clients=10, chains=10, steps=100, **connection):
    async def one_client(starts):
        async with tensorq.AsyncClient(**connection) as client:
            return await asyncio.gather(*(chain(client, x, steps) for x in starts))

    starts = np.random.default_rng(0).random((clients, chains, 2, 1), np.float32)
    return np.array(await asyncio.gather(*map(one_client, starts)))


if __name__ == "__main__":
    if sys.argv[1] == "export":
        export(sys.argv[2])
    else:
        print(asyncio.run(eigenvalues()).round(4))
