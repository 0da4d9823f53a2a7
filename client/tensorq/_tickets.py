"""Who is waiting for what. A ticket is one caller's wait, by a thread or by a task."""

import asyncio
import threading
import time
from _thread import LockType
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from tensorq_broker import codec
from tensorq_broker.records import Record

from ._errors import RequestFailed, TensorqError, failure_of
from ._result import Result


class Ticket:
    # Defaults live on the class, so that the many tickets that never need them are cheap.
    entry = ""  # Known once Redis has accepted the request.
    record: Record | None = None
    outputs = b""  # Those that rode along with the wake-up.
    error: TensorqError | None = None
    done = False
    waiter: "LockType | asyncio.Future[None] | None" = None

    until_accepted = False  # A `submit`: the wait ends once Redis has the request.
    result_ttl: float | None = None  # If the request brings its own.
    has_own_id = True  # This client made the id up, so its inbox hears of it.
    waits_for_room = False  # A `map`: a full queue is no error.
    was_sent = False
    may_be_in_transit = False  # A submit got no reply, and may yet reach Redis.
    is_last_call = False  # The caller's time is up: one more look decides.
    awaits_look = False
    looks = 0
    look_at = 0.0

    def __init__(self, id: str, inputs: bytes = b"", terms: bytes = b"") -> None:
        self.id = id
        self.inputs = inputs  # Empty for a ticket that only watches a request.
        self.terms = terms
        self.created = time.monotonic()

    def result(self) -> Result:
        """What a ticket that is done comes to. Raises if that is a failure."""
        record = self.record
        if record is None:
            raise self.error or TensorqError("the request is not settled", self.id)
        if self.outputs:
            return Result(codec.decode(self.outputs), self.id, self.entry, record)
        if record.state != "done":
            raise failure_of(record, self.id)
        slim = record._replace(outputs=None, outputs_json=None)
        return Result(record.tensors(), self.id, record.entry, slim)

    def outcome(self, return_exceptions: bool) -> Result | RequestFailed:
        try:
            return self.result()
        except RequestFailed as failure:
            if return_exceptions:
                return failure
            raise


class Waiting:
    """The open tickets of one model, by request id."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tickets: dict[str, list[Ticket]] = {}
        self._is_shut = False

    def __bool__(self) -> bool:
        return bool(self._tickets)

    def add(self, ticket: Ticket) -> bool:
        """False once shut."""
        with self._lock:
            if not self._is_shut:
                self._tickets.setdefault(ticket.id, []).append(ticket)
            return not self._is_shut

    def of(self, request_id: str) -> tuple[Ticket, ...]:
        return tuple(self._tickets.get(request_id, ()))

    def all(self) -> list[Ticket]:
        with self._lock:
            return [ticket for tickets in self._tickets.values() for ticket in tickets]

    def shut(self) -> list[Ticket]:
        self._is_shut = True
        return self.all()

    def finish(self, tickets: Iterable[Ticket]) -> list[Ticket]:
        """Close tickets and wake their callers. Returns those that were still open."""
        finished = []
        with self._lock:
            for ticket in tickets:
                if not ticket.done:
                    ticket.done = True
                    finished.append(ticket)
                    same_id = self._tickets.pop(ticket.id)
                    if len(same_id) > 1:
                        self._tickets[ticket.id] = [each for each in same_id if each is not ticket]
        _wake(finished)
        return finished


def _wake(tickets: list[Ticket]) -> None:
    # A caller sets `waiter` and then reads `done`; `finish` does the reverse. One sees the other.
    futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for ticket in tickets:
        waiter = ticket.waiter
        if isinstance(waiter, LockType):
            waiter.release()
        elif waiter is not None:
            futures[waiter.get_loop()].append(waiter)
    for loop, of_loop in futures.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(resolve, *of_loop)


def resolve(*futures: asyncio.Future[None]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
