"""A call: one caller's wait, from its arguments to its outcome."""

import asyncio
from _thread import LockType
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from tensorq_broker.queue.records import Record
from tensorq_broker.queue.terms import Terms
from tensorq_broker.wire.tensors import copied

from .._errors import RequestFailed, TensorqError, failure_of
from .._result import Result
from .spans import end_span

if TYPE_CHECKING:
    from opentelemetry.trace import Span

# `predict` and `map` send a request and wait for its result; `map` also waits while the queue is
# full. `submit` waits only until Redis has the request. `watch` is a handle's wait for a result.
# A `pack` stands for several `predict` or `map` calls.
Purpose = Literal["predict", "map", "submit", "watch", "pack"]
# The outcome of a `submit` is its entry's id.
CallOutcome = Result | Record | TensorqError | str


@dataclass(slots=True, weakref_slot=True, eq=False)
class Call:
    purpose: Purpose
    id: str
    terms: Terms
    inputs: bytes = b""
    id_is_generated: bool = True  # By this client, so no other request has ever had it.
    entry: str = ""  # For a `watch`: the entry that the id must stand for, if that is known.
    outcome: CallOutcome | None = None
    waiter: "LockType | asyncio.Future[None] | Callable[[Call], object] | None" = None
    span: "Span | None" = None

    def is_awaited(self) -> bool:
        return self.waiter is not None

    def result(self) -> Result:
        """The outcome as a result. Raises if it is a failure."""
        outcome = self.outcome
        if isinstance(outcome, Result):
            return outcome
        if isinstance(outcome, Record):
            return result_of(outcome, self.id)
        assert isinstance(outcome, TensorqError)
        raise outcome

    def result_or_failure(self) -> Result | RequestFailed:
        try:
            return self.result()
        except RequestFailed as failure:
            return failure.with_traceback(None)  # The traceback would keep the inputs alive.


def result_of(record: Record, request_id: str) -> Result:
    """Raises if the record is settled with a failure."""
    if record.state != "done":
        raise failure_of(record, request_id)
    slim = record._replace(outputs=None, outputs_json=None)
    return Result(copied(record.tensors()), request_id, record.entry, slim)


def finish(calls: Iterable[Call], outcomes: Iterable[CallOutcome]) -> None:
    """Give each call its outcome, unless it has one, and wake its caller."""
    futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for call, outcome in zip(calls, outcomes, strict=True):
        if call.outcome is not None:
            continue
        if call.span:
            end_span(call.span, call.id, outcome)
        # A caller sets `waiter` and then reads `outcome`. This does the reverse, so one of the
        # two always sees what the other did.
        call.outcome = outcome
        if isinstance(waiter := call.waiter, LockType):
            waiter.release()
        elif callable(waiter):
            waiter(call)
        elif waiter is not None:
            futures[waiter.get_loop()].append(waiter)
    for loop, of_loop in futures.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(resolve, of_loop)


def resolve(futures: Iterable[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
