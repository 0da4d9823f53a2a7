"""Waiting for a call's outcome, on a thread or in a task."""

import asyncio
import math
import threading
from collections.abc import Generator
from importlib import import_module
from typing import Any

from .. import _errors as errors
from .._result import Result
from .calls import Call, resolve
from .channel import Channel

# How long a wait that has timed out gives Redis for the last look and the explanation.
_LAST_LOOK_SECONDS = 1.0


def map_in_order(
    session: Any, model: str, inputs: Any, terms: Any, *limits: Any
) -> Generator[Result | errors.RequestFailed, None, None]:
    """For bulk jobs, until they use `Window` themselves."""
    window = import_module(f"{__package__}.window").Window(session, model, terms, *limits)
    yield from window.results(inputs)


def wait(channel: Channel, call: Call, timeout: float | None) -> Call:
    """Returns the call once it has its outcome."""
    if call.outcome is not None:
        return call
    lock = threading.Lock()
    lock.acquire()
    call.waiter = lock
    try:
        seconds = -1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        if call.outcome is None and not lock.acquire(timeout=seconds):
            channel.time_out(call)
            if channel.outage or not lock.acquire(timeout=_LAST_LOOK_SECONDS):
                raise _silence(channel, call)
    except BaseException:
        channel.abandon([call])
        raise
    return call


async def wait_async(channel: Channel, call: Call, timeout: float | None) -> Call:
    loop = asyncio.get_running_loop()
    try:
        for is_last_look in (False, True):
            future = call.waiter = loop.create_future()
            if call.outcome is not None:
                return call
            if is_last_look:
                channel.time_out(call)
                timeout = 0 if channel.outage else _LAST_LOOK_SECONDS
            alarm = set() if timeout is None or timeout == math.inf else _alarm(loop, timeout)
            alarm.add(future)
            try:
                await future
            finally:
                alarm.discard(future)
            if call.outcome is not None:
                return call
        raise _silence(channel, call)
    except BaseException:
        channel.abandon([call])
        raise


def _silence(channel: Channel, call: Call) -> errors.TensorqError:
    """The error for a wait that timed out while Redis gave no answer either."""
    cause = str(channel.outage or "Redis is not answering")
    if channel.is_accepted(call):
        return errors.WaitTimeout(f"no result in time: {cause}", call.id)
    return errors.BrokerUnavailable(cause, call.id)


class _Latest(threading.local):
    alarm: tuple[asyncio.AbstractEventLoop, float, set[asyncio.Future[None]]] | None = None


_latest = _Latest()


def _alarm(loop: asyncio.AbstractEventLoop, timeout: float) -> set[asyncio.Future[None]]:
    """Futures to resolve after `timeout`, or up to 1% later.

    A timer costs more than the rest of a request, so waits that begin together share one.
    """
    due, slack, latest = loop.time() + timeout, min(timeout / 100, 0.1), _latest.alarm
    if latest and latest[0] is loop and due <= latest[1] <= due + slack:
        return latest[2]
    futures: set[asyncio.Future[None]] = set()

    def ring() -> None:
        _latest.alarm = None  # Nothing may join an alarm that has rung.
        resolve(futures)

    loop.call_at(due + slack, ring)
    _latest.alarm = (loop, due + slack, futures)
    return futures
