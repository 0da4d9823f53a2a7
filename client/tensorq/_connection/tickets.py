"""Who is waiting for what. A ticket is one caller's wait, by a thread or by a task."""

import asyncio
import threading
import time
from _thread import LockType
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from tensorq_broker.queue.records import Record
from tensorq_broker.wire.tensors import Tensors, copied

from .._errors import RequestFailed, TensorqError, failure_of
from .._result import Result


@dataclass(slots=True, eq=False)
class Ticket:
    id: str
    inputs: bytes = b""  # Empty for a ticket that only watches a request.
    terms: bytes = b""
    waits_for_room: bool = False  # A `map`: a full queue is no error.
    until_accepted: bool = False  # A `submit`: the wait ends once Redis has the request.
    result_ttl: float | None = None  # If the request brings its own.
    has_own_id: bool = True  # This client made the id up, so its inbox hears of it.
    created: float = field(default_factory=time.monotonic)

    entry: str = ""  # Known once Redis has accepted the request.
    record: Record | None = None
    tensors: Tensors | None = None  # The outputs, if they rode along with the wake-up.
    error: TensorqError | None = None
    done: bool = False
    waiter: LockType | asyncio.Future[None] | None = None

    was_sent: bool = False
    may_be_in_transit: bool = False  # A submit got no reply, and may yet reach Redis.
    is_last_call: bool = False  # The caller's time is up: one more look decides.
    awaits_look: bool = False
    looks: int = 0
    look_at: float = 0.0

    def result(self) -> Result:
        """What a ticket that is done comes to. Raises if that is a failure."""
        record, tensors = self.record, self.tensors
        if record is None:
            raise self.error or TensorqError("the request is not settled", self.id)
        if tensors is not None:
            # A handle may be read again, and its tensors may be another handle's too.
            return Result(tensors if self.inputs else copied(tensors), self.id, self.entry, record)
        if record.state != "done":
            raise failure_of(record, self.id)
        slim = record._replace(outputs=None, outputs_json=None)
        return Result(copied(record.tensors()), self.id, record.entry, slim)

    def result_or_failure(self) -> Result | RequestFailed:
        try:
            return self.result()
        except RequestFailed as failure:
            return failure


class Waiting:
    """The open tickets of one model, by request id."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._first: dict[str, Ticket] = {}  # Changed by single operations, which need no lock.
        self._others: dict[str, list[Ticket]] = {}  # Those that found their id in `_first`.
        self._is_shut = False

    def __bool__(self) -> bool:
        return bool(self._first or self._others)

    def add(self, ticket: Ticket) -> bool:
        """False once shut. `shut` does these two steps in reverse, so one sees the other."""
        if self._first.setdefault(ticket.id, ticket) is not ticket:
            with self._lock:
                self._others.setdefault(ticket.id, []).append(ticket)
        return not self._is_shut

    def of(self, request_ids: list[str]) -> list[Ticket]:
        tickets = list(filter(None, map(self._first.get, request_ids)))
        if self._others:
            with self._lock:
                tickets += [ticket for id in request_ids for ticket in self._others.get(id, ())]
        return tickets

    def all(self) -> list[Ticket]:
        return self.of(list(self._first.copy() | self._others.copy()))

    def shut(self) -> list[Ticket]:
        self._is_shut = True
        return self.all()

    def finish(self, tickets: Iterable[Ticket]) -> list[Ticket]:
        """Close tickets and wake their callers. Returns those that were still open."""
        finished, first = [], self._first
        with self._lock:
            for ticket in tickets:
                if ticket.done:
                    continue
                ticket.done = True
                finished.append(ticket)
                if first.get(ticket.id) is ticket:
                    del first[ticket.id]
                else:
                    self._others[ticket.id].remove(ticket)
                    if not self._others[ticket.id]:
                        del self._others[ticket.id]
        _wake([ticket.waiter for ticket in finished if ticket.waiter is not None])
        return finished


def _wake(waiters: list[LockType | asyncio.Future[None]]) -> None:
    # A caller sets `waiter` and then reads `done`; `finish` does the reverse. One sees the other.
    futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, LockType):
            waiter.release()
        else:
            futures[waiter.get_loop()].append(waiter)
    for loop, of_loop in futures.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(resolve, *of_loop)


def resolve(*futures: asyncio.Future[None]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
