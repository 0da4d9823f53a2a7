"""Open-loop load on loopback: requests arrive at random, whether or not earlier ones are answered.

A request's latency runs from the moment at which it was due, so a client that falls behind counts.
"""

import asyncio
import select
from collections import deque
from time import perf_counter

import numpy as np

import tensorq

from .http_loads import connect, read_reply
from .loads import Run


def poisson(rate, seconds, seed):
    """Seconds from the start at which requests are due."""
    return np.cumsum(np.random.default_rng(seed).exponential(1 / rate, int(rate * seconds)))


def tensorq_tasks(url, model, inputs, offsets):
    done = [None] * len(offsets)

    async def one(client, output, index):
        answer = (await client.predict(model, inputs[index % len(inputs)]))[output]
        done[index] = (perf_counter(), answer)

    async def main():
        async with tensorq.AsyncClient(url) as client, asyncio.TaskGroup() as tasks:
            (output,) = await client.predict(model, inputs[0])
            due = (perf_counter() + offsets).tolist()
            for index, at in enumerate(due):
                if (early := at - perf_counter()) > 0:
                    await asyncio.sleep(early)
                tasks.create_task(one(client, output, index))
        return due

    return Run(asyncio.run(main()), *zip(*done, strict=True))


def over_http(port, messages, offsets):
    requests, poll = messages.requests, select.epoll()
    connections = connect(port, 512, poll)
    idle, asked, done = deque(connections), {}, {}
    due, sent = (perf_counter() + offsets).tolist(), 0
    while len(done) < len(due):
        while idle and sent < len(due) and due[sent] <= perf_counter():
            asked[descriptor := idle.pop()] = sent
            connections[descriptor].sendall(requests[sent % len(requests)])
            sent += 1
        pause = max(0, due[sent] - perf_counter()) if idle and sent < len(due) else 60
        events = poll.poll(pause)
        if pause == 60 and not events:
            raise TimeoutError(f"port {port} stopped answering")
        for descriptor, _ in events:
            reply = read_reply(connections[descriptor])
            done[asked.pop(descriptor)] = (perf_counter(), reply)
            idle.append(descriptor)
    for connection in connections.values():
        connection.close()
    return Run.of_replies(due, done, messages.read)
