"""The client for threads."""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import Literal, Self, overload

from tensorq_broker.admin.status import Status
from tensorq_broker.queue.keys import Priority
from tensorq_broker.queue.records import State
from tensorq_broker.wire.signatures import Signature

from ._base import LAST_CALL_SECONDS, BaseClient, BaseHandle, map_ticket, silence
from ._bulk_job import BulkJob
from ._connection.arguments import check_limits
from ._connection.channel import Channel
from ._connection.session import Session
from ._connection.tickets import Ticket
from ._errors import RequestFailed
from ._result import Result


class Handle(BaseHandle):
    """A request that Redis has accepted."""

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the outcome. A timeout leaves the request alone."""
        check_limits(timeout)
        return _wait(self._session.channel(self.model), self._watch(), timeout).result()

    def state(self) -> State:
        return self._state()

    def cancel(self) -> bool:
        """Returns whether it was in time: only a request that has not started can be cancelled."""
        return self._cancel()


class Client(BaseClient):
    """Safe across threads and forks. Build one and share it."""

    def predict(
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
        """Send one request and wait for its result. On a timeout the request is cancelled."""
        check_limits(timeout)
        session = self._session
        channel = session.channel(model)
        ticket = session.ticket(inputs, session.terms(signature, outputs, priority, expires_in))
        return _wait(channel, channel.open(ticket), timeout).result()

    def submit(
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
    ) -> Handle:
        """Returns once Redis has the request. Repeating it with the same `id` is safe."""
        session = self._session
        channel = session.channel(model)
        ticket = session.submission(
            inputs, id, signature, outputs, priority, expires_in, result_ttl
        )
        if error := _wait(channel, channel.open(ticket), None).error:
            raise error
        return Handle(session, model, ticket.id, ticket)

    def attach(self, model: str, id: str) -> Handle:
        """A handle to a request that any process submitted. Does no I/O."""
        return Handle(self._session, model, id)

    @overload
    def map(
        self,
        model: str,
        inputs: Iterable[object],
        *,
        return_exceptions: Literal[False] = False,
        max_in_flight: int = ...,
        timeout: float | None = ...,
        signature: str | None = ...,
        outputs: Sequence[str] | None = ...,
        priority: Priority = ...,
        expires_in: float | None = ...,
    ) -> Generator[Result, None, None]: ...

    @overload
    def map(
        self,
        model: str,
        inputs: Iterable[object],
        *,
        return_exceptions: bool,
        max_in_flight: int = ...,
        timeout: float | None = ...,
        signature: str | None = ...,
        outputs: Sequence[str] | None = ...,
        priority: Priority = ...,
        expires_in: float | None = ...,
    ) -> Generator[Result | RequestFailed, None, None]: ...

    def map(
        self,
        model: str,
        inputs: Iterable[object],
        *,
        return_exceptions: bool = False,
        max_in_flight: int = 256,
        timeout: float | None = None,
        signature: str | None = None,
        outputs: Sequence[str] | None = None,
        priority: Priority = "normal",
        expires_in: float | None = None,
    ) -> Generator[Result | RequestFailed, None, None]:
        """One request for each item, lazily, with the results in order. `timeout` is for each."""
        check_limits(timeout, max_in_flight)
        session = self._session
        terms = session.terms(signature, outputs, priority, expires_in)
        return map_in_order(
            session, model, inputs, terms, max_in_flight, timeout, return_exceptions
        )

    def bulk(
        self,
        model: str,
        source: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        key: str | None = None,
        signature: str | None = None,
        outputs: Sequence[str] | None = None,
        header: bool | None = None,
        decimal: str | None = None,
        local: bool = False,
        rq_url: str | None = None,
    ) -> BulkJob:
        """Begin or resume scoring a file into a Parquet data set. Needs the `bulk` extra."""
        from ._bulk.job import begin
        from ._bulk.planning import Order

        paths = os.fspath(source), os.fspath(out)
        order = Order(model, *paths, columns, key, signature, outputs, header, decimal)
        return BulkJob(self._session, begin(self._session, order, local, rq_url), local)

    def describe(self, model: str) -> dict[str, Signature]:
        """The model's signatures by name, as its workers last published them."""
        return self._session.describe(model)

    def status(self, model: str) -> Status:
        return self._session.status(model)

    def close(self) -> None:
        """Ends all waits with an error. Requests sent with `submit` carry on."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
                yield read(_wait(channel, window.popleft(), timeout))
        while window:
            yield read(_wait(channel, window.popleft(), timeout))
    finally:
        channel.abandon(window)


def _wait(channel: Channel, ticket: Ticket, timeout: float | None) -> Ticket:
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
