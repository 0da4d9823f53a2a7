"""The client for threads."""

from collections.abc import Generator, Iterable, Sequence
from typing import Literal, Self, overload

from tensorq_broker.admin.status import Status
from tensorq_broker.queue.keys import Priority
from tensorq_broker.queue.records import State
from tensorq_broker.wire.signatures import Signature

from ._base import BaseHandle
from ._bulk_job import BulkCalls
from ._connection.arguments import check_limits
from ._connection.waiting import map_in_order, wait
from ._errors import RequestFailed
from ._result import Result


class Handle(BaseHandle):
    """A request that Redis has accepted."""

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the outcome. A timeout leaves the request alone."""
        check_limits(timeout)
        return wait(self._session.channel(self.model), self._watch(), timeout).result()

    def state(self) -> State:
        return self._state()

    def cancel(self) -> bool:
        """Returns whether it was in time: only a request that has not started can be cancelled."""
        return self._cancel()


class Client(BulkCalls):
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
        return wait(channel, channel.open(ticket), timeout).result()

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
        if error := wait(channel, channel.open(ticket), None).error:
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
