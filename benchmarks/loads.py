"""Closed-loop load on loopback: a fixed number in flight, for a fixed time."""

import asyncio
import itertools
import select
import socket
import time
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
    def of_mosec(cls, sent, done):
        """`done[i]` is when request `i` was answered, and the whole reply."""
        answered, replies = zip(*(done[index] for index in range(len(sent))), strict=True)
        if not all(reply.startswith(b"HTTP/1.1 200") for reply in replies):
            raise ConnectionError("Mosec answered with an error")
        bodies = [np.frombuffer(reply.partition(b"\r\n\r\n")[2], np.float32) for reply in replies]
        return cls(sent, answered, bodies)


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


def mosec_requests(inputs):
    bodies = [item.encode() if isinstance(item, str) else item.tobytes() for item in inputs]
    head = b"POST /inference HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    return [head % len(body) + body for body in bodies]


def mosec_connections(port, count, poll):
    connections = [socket.create_connection(("127.0.0.1", port), 60) for _ in range(count)]
    for connection in connections:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        poll.register(connection, select.EPOLLIN)
    return connections


def mosec_reply(connection):
    reply = connection.recv(65536)
    while not reply.partition(b"\r\n\r\n")[2]:
        reply += connection.recv(65536)
    return reply


def over_sockets(port, encoded, read_reply, in_flight, seconds):
    """A raw keep-alive socket for each request in flight. Returns when each request was sent and,
    by its number, when it was answered and with what."""
    sent, done, poll, open_ = [], {}, select.epoll(), {}
    requests = enumerate(in_turn(seconds, encoded, sent))

    def send_next(connection):
        index, request = next(requests, (None, None))
        if request is None:
            del open_[connection.fileno()]
            connection.close()
        else:
            open_[connection.fileno()] = (connection, index)
            connection.sendall(request)

    for connection in mosec_connections(port, in_flight, poll):
        open_[connection.fileno()] = None
        send_next(connection)
    while open_:
        events = poll.poll(60)
        if not events:
            raise TimeoutError(f"port {port} stopped answering")
        for descriptor, _ in events:
            connection, index = open_[descriptor]
            reply = read_reply(connection)
            done[index] = (perf_counter(), reply)
            send_next(connection)
    return sent, done


def mosec(port, inputs, in_flight, seconds):
    requests = mosec_requests(inputs)
    return Run.of_mosec(*over_sockets(port, requests, mosec_reply, in_flight, seconds))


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


def wait_for(attempt, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
