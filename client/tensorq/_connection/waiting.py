"""Waiting for calls on a thread."""

import threading
from collections import deque
from collections.abc import Generator, Iterable

from .._base import LAST_CALL_SECONDS, map_ticket, silence
from .._errors import RequestFailed
from .._result import Result
from .channel import Channel
from .session import Session
from .tickets import Ticket


def map_in_order(
    session: Session,
    model: str,
    inputs: Iterable[object],
    terms: bytes,
    max_in_flight: int,
    timeout: float | None,
    return_exceptions: bool,
) -> Generator[Result | RequestFailed, None, None]:
    channel = session.channel(model)
    read = Ticket.result_or_failure if return_exceptions else Ticket.result
    window: deque[Ticket] = deque()
    try:
        for item in inputs:
            window.append(map_ticket(session, channel, item, terms))
            if window[0].done or len(window) >= max_in_flight:
                yield read(wait(channel, window.popleft(), timeout))
        while window:
            yield read(wait(channel, window.popleft(), timeout))
    finally:
        channel.abandon(window)


def wait(channel: Channel, ticket: Ticket, timeout: float | None) -> Ticket:
    if ticket.done:
        return ticket
    lock = threading.Lock()
    lock.acquire()
    ticket.waiter = lock
    try:
        seconds = -1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        if not (ticket.done or lock.acquire(timeout=seconds)):
            channel.last_call(ticket)
            if channel.outage or not lock.acquire(timeout=LAST_CALL_SECONDS):
                raise silence(channel, ticket)
    except BaseException:
        channel.abandon([ticket])
        raise
    return ticket
