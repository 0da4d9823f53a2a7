"""One model's traffic. Callers leave tickets; one thread takes them to Redis, many at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tensorq_broker.admin.inspector import Inspector
from tensorq_broker.errors import Refused, Unavailable
from tensorq_broker.queue.keys import Keys
from tensorq_broker.queue.producer import ID_TAKEN, MEMORY_FULL, REFUSALS, Producer
from tensorq_broker.queue.records import SETTLED, Record
from tensorq_broker.transport.backoff import pauses

from .. import _errors as errors
from .._errors import TensorqError
from .listener import Listener
from .tickets import Ticket, Waiting

# A script blocks Redis while it runs, so each round trip is kept small.
_TRIP_REQUESTS, _TRIP_BYTES = 512, 2**20
_FREE_AT = 100  # Records. Freed soon, they are still in Redis's cache, and hold it up only briefly.
_POLL_EVERY, _POLL_UNHEARD_EVERY, _TIDY_EVERY = 0.5, 0.02, 0.2
# Checking that an entry exists makes Redis copy it, so a large one is checked less often.
_LARGE_BYTES, _LARGE_CHECK_EVERY = 2**16, 8
_TOO_OLD = "Redis gave no reply within result_ttl; sending the request again could run it twice"


@dataclass(frozen=True)
class Policy:
    max_backlog: int
    resubmit: bool
    reconnect_timeout: float

    def patience(self, inspector: Inspector) -> float:
        """A Redis that has never answered is more likely a wrong URL than an outage."""
        return (
            self.reconnect_timeout
            if inspector.link.has_answered
            else min(self.reconnect_timeout, 1)
        )


class Channel:
    def __init__(self, inspector: Inspector, model: str, inbox: str, policy: Policy) -> None:
        self.model = model
        self.producer = Producer(inspector.link, Keys(inspector.namespace, model))
        self.outage: Unavailable | None = None
        self._inspector = inspector
        self._inbox = inbox
        self._policy = policy

        # Any thread appends to these; only the channel's own thread takes from them.
        self._to_send: deque[Ticket] = deque()
        self._to_look_at: deque[Ticket] = deque()
        self._to_cancel: deque[Ticket] = deque()
        self._to_free: deque[str] = deque()

        self._without_room: deque[Ticket] = deque()
        self._room_pauses = pauses()
        self._retry_at = self._poll_at = self._tidy_at = 0.0
        self._trimmed_to = ""

        self._waiting = Waiting()
        self._work = threading.Event()
        self._closed = threading.Event()
        self._listener = Listener(self.producer, inbox, self._waiting, self._finish, self.look_at)
        self._thread = threading.Thread(target=self._serve, name="tensorq-sender", daemon=True)
        self._thread.start()

    def open(self, ticket: Ticket) -> Ticket:
        """Send the ticket's request or, if it brings none, watch the one with its id."""
        if not self._waiting.add(ticket):
            raise errors.closed(ticket.id)
        if ticket.inputs:
            self._to_send.append(ticket)
        else:
            self.look_at([ticket])
            self._listener.rouse()
        if not self._work.is_set():
            self._work.set()
        return ticket

    def look_at(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            if not ticket.awaits_look:  # Or polls could pile up faster than they are served.
                ticket.awaits_look = True
                self._to_look_at.append(ticket)
        if tickets:
            self._work.set()

    def last_call(self, ticket: Ticket) -> None:
        """Have the ticket finished promptly: with its outcome, or with why there is none yet."""
        ticket.is_last_call = True
        self.look_at([ticket])

    def nudge(self, request_id: str) -> None:
        self.look_at(self._waiting.of([request_id]))

    def abandon(self, tickets: Iterable[Ticket]) -> None:
        """Nobody will read these. A request that only its ticket knows of is cancelled."""
        self._cancel_later(self._waiting.finish(tickets))

    def close(self) -> None:
        self._fail(self._waiting.shut(), errors.closed)
        self._closed.set()
        self._work.set()
        self._listener.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join(2)

    def _serve(self) -> None:
        failing_since, waits = None, pauses()
        while not self._closed.is_set():
            self._work.clear()
            began = time.monotonic()
            try:
                self._round(began)
            except Unavailable as error:
                self.outage, failing_since = error, failing_since or began
                self._endure(error, failing_since)
                self._closed.wait(next(waits))
                continue
            except Exception as error:  # Whatever it is, no caller may be left waiting.
                kind = errors.BrokerUnavailable if isinstance(error, Refused) else TensorqError
                self._fail(self._waiting.all(), partial(kind, str(error)))
                self._to_cancel.clear()
                self._to_free.clear()
            if failing_since:
                self.outage, failing_since, waits = None, None, pauses()
            self._work.wait(self._idle_time())
        with suppress(Unavailable, Refused):
            while not self.outage and (self._to_cancel or self._to_free):
                self._cancel_some()
                self._free_some()
            if not self.outage:
                self.producer.delete_inbox(self._inbox)

    def _round(self, now: float) -> None:
        if self._to_send:
            self._submit_some(self._to_send)
        if self._without_room and now >= self._retry_at:
            self._submit_some(self._without_room)
        if now >= self._poll_at:
            self._queue_polls(now)
        if self._to_look_at:
            self._look_at_some()
        if self._to_cancel:
            self._cancel_some()
        if now >= self._tidy_at or len(self._to_free) >= _FREE_AT:
            self._free_some()
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_EVERY
            self._trim_inbox()

    def _idle_time(self) -> float | None:
        if self._to_send or self._to_look_at or self._to_cancel:
            return 0
        if not (self._waiting or self._to_free):
            return None
        due = min(self._poll_at, self._tidy_at)
        return max(0, (min(due, self._retry_at) if self._without_room else due) - time.monotonic())

    def _endure(self, error: Unavailable, failing_since: float) -> None:
        limit = time.monotonic() - self._policy.patience(self._inspector)
        tickets = self._waiting.all()
        spent = [ticket for ticket in tickets if max(ticket.created, failing_since) <= limit]
        self._fail(spent, partial(errors.BrokerUnavailable, str(error)))
        self.look_at(tickets)

    def _submit_some(self, source: deque[Ticket]) -> None:
        tickets: list[Ticket] = []
        size = 0
        for _ in range(min(len(source), _TRIP_REQUESTS)):
            ticket = source.popleft()
            ticket.was_sent = True  # Before reading `done`, so that `abandon` knows to cancel.
            if ticket.may_be_in_transit and not self._is_young(ticket):
                self._fail([ticket], partial(errors.BrokerUnavailable, _TOO_OLD))
            if not ticket.done:
                tickets.append(ticket)
                if (size := size + len(ticket.inputs)) >= _TRIP_BYTES:
                    break
        if not tickets:
            return
        if not all(ticket.until_accepted for ticket in tickets):
            self._listener.rouse()
        try:
            replies = self.producer.submit(tickets, self._policy.max_backlog)
        except Unavailable:
            for ticket in tickets:
                ticket.may_be_in_transit = True
            source.extendleft(reversed(tickets))
            raise
        self._note_replies(tickets, replies)

    def _note_replies(self, tickets: list[Ticket], replies: list[str]) -> None:
        finished, without_room = [], []
        for ticket, reply in zip(tickets, replies, strict=True):
            if reply not in REFUSALS:
                ticket.entry = reply
                if ticket.until_accepted or ticket.record:
                    finished.append(ticket)
            elif ticket.waits_for_room and reply != ID_TAKEN:
                without_room.append(ticket)
            else:
                ticket.error = self._refusal(reply, ticket.id)
                finished.append(ticket)
        self._finish(finished)
        if without_room:
            if len(without_room) < len(tickets):
                self._room_pauses = pauses()
            self._without_room.extend(without_room)
            self._without_room = deque(sorted(self._without_room, key=lambda t: t.created))
            self._retry_at = time.monotonic() + next(self._room_pauses)

    def _refusal(self, reply: str, request_id: str) -> TensorqError:
        if reply == ID_TAKEN:
            return errors.InvalidInput(
                f"id {request_id!r} is taken, by other inputs or options", request_id
            )
        if reply == MEMORY_FULL:
            return errors.QueueFull("Redis is over maxmemory", request_id)
        limit = self._policy.max_backlog
        return errors.QueueFull(f"{self.model}'s backlog is at max_backlog={limit}", request_id)

    def _queue_polls(self, now: float) -> None:
        self._poll_at = now + _POLL_EVERY
        for ticket in self._waiting.all():
            if not ticket.awaits_look and now >= (ticket.look_at or ticket.created + _POLL_EVERY):
                self.look_at([ticket])
            if not ticket.has_own_id:
                self._poll_at = now + _POLL_UNHEARD_EVERY

    def _look_at_some(self) -> None:
        taken = [
            self._to_look_at.popleft() for _ in range(min(len(self._to_look_at), _TRIP_REQUESTS))
        ]
        for ticket in taken:
            ticket.awaits_look = False
        tickets = [ticket for ticket in dict.fromkeys(taken) if not ticket.done]
        # A request that Redis has not accepted has no record to read.
        known = [t for t in tickets if (t.entry or not t.inputs) and not t.until_accepted]
        if known:
            records = self.producer.look([t.id for t in known], [_needs_check(t) for t in known])
            self._finish(
                [t for t, record in zip(known, records, strict=True) if self._note(t, record)]
            )
        if late := [ticket for ticket in tickets if ticket.is_last_call and not ticket.done]:
            self._time_out(late)

    def _note(self, ticket: Ticket, record: Record | None) -> bool:
        """Take in what was read. Returns whether the ticket's wait is over."""
        now = time.monotonic()
        ticket.looks += 1
        if ticket.has_own_id:
            ticket.look_at = now + _POLL_EVERY
        else:
            ticket.look_at = now + min((now - ticket.created) / 4, _POLL_EVERY)
            self._poll_at = min(self._poll_at, now + _POLL_UNHEARD_EVERY)
        if record is not None and (ticket.inputs or ticket.entry in ("", record.entry)):
            if record.state in SETTLED:
                ticket.record = record
            return record.state in SETTLED
        if ticket.inputs and self._policy.resubmit and self._is_young(ticket):
            ticket.entry = ""
            self._to_send.append(ticket)
            return False
        ticket.error = errors.unknown(self.model, ticket.id)
        return True

    def _is_young(self, ticket: Ticket) -> bool:
        """Past result_ttl, a missing record may be one that was settled and has expired."""
        ttl = ticket.result_ttl or self.producer.result_ttl_ms / 1000
        return time.monotonic() - ticket.created < ttl

    def _time_out(self, tickets: list[Ticket]) -> None:
        try:
            seen = self._inspector.why_no_result(self.model)
        except Refused as error:
            seen = str(error)
        # Cancelled before the caller hears, so that what it sees next is already tidy.
        self._cancel_later(tickets)
        self._cancel_some()
        for ticket in tickets:
            ticket.error = errors.WaitTimeout(f"no result in time: {seen}", ticket.id)
            ticket.was_sent = False
        self._finish(tickets)

    def _finish(self, tickets: list[Ticket]) -> None:
        if tickets:
            # A record stays while a repeat of its submit could still arrive, and must find it.
            self._to_free += [
                ticket.id
                for ticket in self._waiting.finish(tickets)
                if ticket.inputs and ticket.record and not ticket.may_be_in_transit
            ]

    def _fail(self, tickets: list[Ticket], error: Callable[[str], TensorqError]) -> None:
        for ticket in tickets:
            if not ticket.done:
                ticket.error = error(ticket.id)
        # A failed submit is left alone: its caller has the id, and may attach to it.
        self._cancel_later(t for t in self._waiting.finish(tickets) if not t.until_accepted)

    def _cancel_later(self, tickets: Iterable[Ticket]) -> None:
        self._to_cancel.extend(t for t in tickets if t.was_sent and t.has_own_id)
        self._work.set()

    def _cancel_some(self) -> None:
        tickets = [self._to_cancel[i] for i in range(min(len(self._to_cancel), _TRIP_REQUESTS))]
        in_time = self.producer.cancel([ticket.id for ticket in tickets]) if tickets else []
        for cancelled in in_time:
            ticket = self._to_cancel.popleft()
            if cancelled and not ticket.may_be_in_transit:
                self._to_free.append(ticket.id)

    def _free_some(self) -> None:
        # Not repeated if it fails: the records expire by themselves.
        if ids := [self._to_free.popleft() for _ in range(min(len(self._to_free), 1000))]:
            with suppress(Refused):
                self.producer.free(ids)

    def _trim_inbox(self) -> None:
        read_up_to = self._listener.read_up_to
        if read_up_to not in (self._trimmed_to, "0-0"):
            self._trimmed_to = read_up_to
            with suppress(Refused):
                self.producer.trim_inbox(self._inbox, read_up_to)


def _needs_check(ticket: Ticket) -> bool:
    if ticket.is_last_call:
        return True
    if len(ticket.inputs) > _LARGE_BYTES or not ticket.has_own_id:
        return ticket.looks % _LARGE_CHECK_EVERY == _LARGE_CHECK_EVERY - 1
    return bool(ticket.looks or ticket.inputs)
