"""Closed-loop load over raw keep-alive sockets, which cost the load's own process the least."""

import re
import select
import socket
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from .loads import Run, in_turn

_content_length = re.compile(rb"content-length: *(\d+)", re.IGNORECASE).search


class Messages(NamedTuple):
    """A request for each of a workload's inputs, and how to read a reply's one row."""

    requests: list
    read: Callable


def for_mosec(inputs):
    bodies = [item.encode() if isinstance(item, str) else item.tobytes() for item in inputs]
    requests = [post("/inference", body) for body in bodies]
    return Messages(requests, lambda body: np.frombuffer(body, np.float32))


def post(path, body, headers=""):
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def connect(port, count, poll):
    """Returns the connections by their descriptors."""
    connections = [socket.create_connection(("127.0.0.1", port), 60) for _ in range(count)]
    for connection in connections:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        poll.register(connection, select.EPOLLIN)
    return {connection.fileno(): connection for connection in connections}


def read_reply(connection):
    """The body of a reply, which must be a 200."""
    received = b""
    while chunk := connection.recv(65536):
        received += chunk
        head, is_whole, body = received.partition(b"\r\n\r\n")
        if is_whole and len(body) >= int(_content_length(head)[1]):
            if head.startswith(b"HTTP/1.1 200"):
                return body
            break
    raise ConnectionError(received)


def over_http(port, messages, in_flight, seconds):
    """One socket for each request in flight."""
    sent, asked, done, poll = [], {}, {}, select.epoll()
    requests = enumerate(in_turn(seconds, messages.requests, sent))
    connections = connect(port, in_flight, poll)

    def send_next(descriptor):
        asked[descriptor], request = next(requests, (None, None))
        if request is None:
            connections.pop(descriptor).close()
        else:
            connections[descriptor].sendall(request)

    for descriptor in list(connections):
        send_next(descriptor)
    while connections:
        if not (events := poll.poll(60)):
            raise TimeoutError(f"port {port} stopped answering")
        for descriptor, _ in events:
            reply = read_reply(connections[descriptor])
            done[asked[descriptor]] = (perf_counter(), reply)
            send_next(descriptor)
    return Run.of_replies(sent, done, messages.read)
