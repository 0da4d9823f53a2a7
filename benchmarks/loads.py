"""Closed-loop load on loopback: a fixed number in flight, for a fixed time."""

import asyncio
import itertools
from collections import deque
from dataclasses import dataclass
from time import perf_counter

import numpy as np

import tensorq


@dataclass
class Run:
    """Request `i` was sent input `i % len(inputs)`."""

    sent: list
    answered: list
    answers: list

    @property
    def rate(self):
        return len(self.answers) / (max(self.answered) - self.sent[0])

    @property
    def p50(self):
        return float(np.median(np.subtract(self.answered, self.sent)))

    @property
    def p99(self):
        return float(np.percentile(np.subtract(self.answered, self.sent), 99))

    @classmethod
    def of_replies(cls, sent, done, read):
        """`done[i]` is when request `i` was answered, and with what."""
        answered, replies = zip(*(done[index] for index in range(len(sent))), strict=True)
        return cls(sent, answered, list(map(read, replies)))


def in_turn(seconds, inputs, sent):
    deadline = perf_counter() + seconds
    for item in itertools.cycle(inputs):
        if (now := perf_counter()) > deadline:
            return
        sent.append(now)
        yield item


def tensorq_threads(url, model, inputs, in_flight, seconds):
    """`Client.map`; or, with one in flight, `Client.predict`."""
    run = Run([], [], [])
    with tensorq.Client(url) as client:
        (output,) = client.predict(model, inputs[0])
        items = in_turn(seconds, list(inputs), run.sent)
        if in_flight == 1:
            results = (client.predict(model, item) for item in items)
        else:
            results = client.map(model, items, max_in_flight=in_flight)
        for result in results:
            run.answered.append(perf_counter())
            run.answers.append(result[output])
    return run


def tensorq_tasks(url, model, inputs, in_flight, seconds):
    """`in_flight` tasks, each awaiting `AsyncClient.predict` in a loop."""
    sent, done = [], {}

    async def task(client, output, items):
        for index, item in items:
            answer = (await client.predict(model, item))[output]
            done[index] = (perf_counter(), answer)

    async def main():
        async with tensorq.AsyncClient(url) as client:
            (output,) = await client.predict(model, inputs[0])
            items = enumerate(in_turn(seconds, list(inputs), sent))
            await asyncio.gather(*(task(client, output, items) for _ in range(in_flight)))

    asyncio.run(main())
    return Run(sent, *zip(*(done[index] for index in range(len(sent))), strict=True))


def rq(url, name, inputs, in_flight, seconds):
    from .serve_rq import open_queue

    queue, run, window = open_queue(url, name), Run([], [], []), deque()

    def collect():
        result = window.popleft().latest_result(timeout=60)
        run.answered.append(perf_counter())
        run.answers.append(np.frombuffer(result.return_value, np.float32))

    queue.connection.connection_pool.connection_kwargs["socket_timeout"] = 90
    for item in in_turn(seconds, inputs, run.sent):
        window.append(
            queue.enqueue("benchmarks.serve_rq.predict", name, item.tobytes(), result_ttl=60)
        )
        if len(window) >= in_flight:
            collect()
    while window:
        collect()
    return run
