"""The client for asyncio."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Sequence,
)
from typing import Any, Literal, Self, overload

from tensorq_broker.admin.status import Status
from tensorq_broker.queue.keys import Priority
from tensorq_broker.queue.records import State
from tensorq_broker.wire.signatures import Signature

from ._base import LAST_CALL_SECONDS, BaseClient, BaseHandle, map_ticket, silence
from ._connection.arguments import check_limits
from ._connection.channel import Channel
from ._connection.tickets import Ticket, resolve
from ._errors import RequestFailed
from ._result import Result


class AsyncHandle(BaseHandle):
    """As `Handle`. Awaiting it gives its result."""

    async def result(self, timeout: float | None = None) -> Result:
        check_limits(timeout)
        return (await _wait(self._session.channel(self.model), self._watch(), timeout)).result()

    async def state(self) -> State:
        return await asyncio.to_thread(self._state)

    async def cancel(self) -> bool:
        return await asyncio.to_thread(self._cancel)

    def __await__(self) -> Generator[Any, None, Result]:
        return self.result().__await__()


class AsyncClient(BaseClient):
    """As `Client`. It is tied to no event loop; cancelling a `predict` cancels its request."""

    async def predict(
        self,
        model: str,
        inputs: object,
        *,
        timeout: float | None = 60.0,
        signature: str | None = None,
        outputs: Sequence[str] | None = None,
        priority: Priority = "normal",
        expires_in: float | None = None,
    ) -> Result:
        check_limits(timeout)
        session = self._session
        channel = session.channel(model)
        ticket = session.ticket(inputs, session.terms(signature, outputs, priority, expires_in))
        return (await _wait(channel, channel.open(ticket), timeout)).result()

    async def submit(
        self,
        model: str,
        inputs: object,
        *,
        id: str | None = None,
        signature: str | None = None,
        outputs: Sequence[str] | None = None,
        priority: Priority = "normal",
        expires_in: float | None = None,
        result_ttl: float | None = None,
    ) -> AsyncHandle:
        session = self._session
        channel = session.channel(model)
        ticket = session.submission(
            inputs, id, signature, outputs, priority, expires_in, result_ttl
        )
        if error := (await _wait(channel, channel.open(ticket), None)).error:
            raise error
        return AsyncHandle(session, model, ticket.id, ticket)

    def attach(self, model: str, id: str) -> AsyncHandle:
        return AsyncHandle(self._session, model, id)

    @overload
    def map(
        self,
        model: str,
        inputs: Iterable[object] | AsyncIterable[object],
        *,
        return_exceptions: Literal[False] = False,
        max_in_flight: int = ...,
        timeout: float | None = ...,
        signature: str | None = ...,
        outputs: Sequence[str] | None = ...,
        priority: Priority = ...,
        expires_in: float | None = ...,
    ) -> AsyncGenerator[Result, None]: ...

    @overload
    def map(
        self,
        model: str,
        inputs: Iterable[object] | AsyncIterable[object],
        *,
        return_exceptions: bool,
        max_in_flight: int = ...,
        timeout: float | None = ...,
        signature: str | None = ...,
        outputs: Sequence[str] | None = ...,
        priority: Priority = ...,
        expires_in: float | None = ...,
    ) -> AsyncGenerator[Result | RequestFailed, None]: ...

    def map(
        self,
        model: str,
        inputs: Iterable[object] | AsyncIterable[object],
        *,
        return_exceptions: bool = False,
        max_in_flight: int = 256,
        timeout: float | None = None,
        signature: str | None = None,
        outputs: Sequence[str] | None = None,
        priority: Priority = "normal",
        expires_in: float | None = None,
    ) -> AsyncGenerator[Result | RequestFailed, None]:
        check_limits(timeout, max_in_flight)
        session = self._session
        channel = session.channel(model)
        terms = session.terms(signature, outputs, priority, expires_in)
        items = inputs if isinstance(inputs, AsyncIterable) else _as_async(inputs)
        tickets = (map_ticket(session, channel, item, terms) async for item in items)
        return _in_order(channel, tickets, max_in_flight, timeout, return_exceptions)

    async def describe(self, model: str) -> dict[str, Signature]:
        return await asyncio.to_thread(self._session.describe, model)

    async def status(self, model: str) -> Status:
        return await asyncio.to_thread(self._session.status, model)

    async def close(self) -> None:
        await asyncio.to_thread(self._session.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _as_async(items: Iterable[object]) -> AsyncIterator[object]:
    for item in items:
        yield item


async def _in_order(
    channel: Channel,
    tickets: AsyncIterator[Ticket],
    max_in_flight: int,
    timeout: float | None,
    return_exceptions: bool,
) -> AsyncGenerator[Result | RequestFailed, None]:
    read = Ticket.result_or_failure if return_exceptions else Ticket.result
    window: deque[Ticket] = deque()
    try:
        while (ticket := await anext(tickets, None)) or window:
            if ticket:
                window.append(ticket)
            if len(window) >= max_in_flight or window[0].done or not ticket:
                yield read(await _wait(channel, window.popleft(), timeout))
    finally:
        channel.abandon(window)


async def _wait(channel: Channel, ticket: Ticket, timeout: float | None) -> Ticket:
    try:
        if not ticket.done:
            await _sleep_on(ticket, timeout)
        if not ticket.done:
            channel.last_call(ticket)
            await _sleep_on(ticket, 0 if channel.outage else LAST_CALL_SECONDS)
        if not ticket.done:
            raise silence(channel, ticket)
    except BaseException:
        channel.abandon([ticket])
        raise
    return ticket


async def _sleep_on(ticket: Ticket, timeout: float | None) -> None:
    future = ticket.waiter = asyncio.get_running_loop().create_future()
    if ticket.done:
        return
    alarm = set() if timeout in (None, math.inf) else _alarm(future.get_loop(), timeout or 0)
    alarm.add(future)
    try:
        await future
    finally:
        alarm.discard(future)


class _Latest(threading.local):
    alarm: tuple[asyncio.AbstractEventLoop, float, set[asyncio.Future[None]]] | None = None


_latest = _Latest()


def _alarm(loop: asyncio.AbstractEventLoop, timeout: float) -> set[asyncio.Future[None]]:
    """Futures to resolve after `timeout`, or up to 1% later.

    A timer costs more than the rest of a request, so waits that begin together share one.
    """
    due, slack = loop.time() + timeout, min(timeout / 100, 0.1)
    if _latest.alarm and _latest.alarm[0] is loop and due <= _latest.alarm[1] <= due + slack:
        return _latest.alarm[2]
    futures: set[asyncio.Future[None]] = set()

    def ring() -> None:
        _latest.alarm = None  # Nothing may join an alarm that has rung.
        resolve(*futures)

    loop.call_at(due + slack, ring)
    _latest.alarm = (loop, due + slack, futures)
    return futures
