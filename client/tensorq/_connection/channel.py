"""One model's traffic. Callers leave calls here, and one thread takes them to Redis together."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TypeVar

from tensorq_broker.admin.inspector import Inspector
from tensorq_broker.errors import Refused, Unavailable
from tensorq_broker.queue.inbox import Inbox, WakeUp
from tensorq_broker.queue.keys import Keys
from tensorq_broker.queue.producer import Producer
from tensorq_broker.transport.backoff import pauses

from .. import _errors as errors
from .calls import Call, finish
from .listener import Listener
from .polling import Polling
from .tickets import TRIP_REQUESTS, Policy, Ticket, Tickets

T = TypeVar("T")

_IDLE_SECONDS = 5.0  # With no call for this long, the threads end and the inbox is deleted.
_TIDY_EVERY = 0.2
_FREE_AT = 100  # Records. Freed soon, they are still in Redis's cache, and hold it up only briefly.
# Checking that a request still has its entry makes Redis copy the entry, so not every look does.
_CHECK_EVERY = 4
_ROUND_FETCH_BYTES = 2**23
_UNREAD_BYTES = 2**27  # Of large outputs that are fetched before their caller asks for them.


class Channel:
    """Its threads start with the first call, and end when it is idle or closed."""

    def __init__(self, inspector: Inspector, model: str, inbox: str, policy: Policy) -> None:
        keys = Keys(inspector.namespace, model)
        self.producer = Producer(inspector.link, keys)
        self.outage: Unavailable | None = None
        self._inspector = inspector
        self._inbox = Inbox(inspector.link, keys, inbox)

        # Callers append to these without a lock, and the channel's thread takes from them.
        self._new: deque[Call] = deque()
        self._late: deque[Call] = deque()
        self._abandoned: deque[Call] = deque()

        self._lock = threading.RLock()  # For the tickets. It is never held during I/O.
        self._tickets = Tickets(model, policy)
        self._polling = Polling()
        self._unread: list[tuple[weakref.ref[Call], int]] = []
        self._room_pauses = pauses()
        self._retry_at = self._tidy_at = 0.0
        self._work = threading.Event()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def open(self, call: Call) -> Call:
        """Send the call's request or, for a `watch`, look for the one with its id."""
        self._new.append(call)
        if self._thread is None or not self._work.is_set():
            self._rouse()
        if self._closed.is_set():  # Read last, since `close` sets it before it empties `_new`.
            raise errors.closed(call.id)
        return call

    def time_out(self, call: Call) -> None:
        """End the call promptly: with its outcome if one more look finds it, or with why not."""
        self._late.append(call)
        self._rouse()

    def abandon(self, calls: Iterable[Call]) -> None:
        """Nobody will read these calls' outcomes, so their requests are cancelled."""
        self._abandoned.extend(call for call in calls if call.outcome is None)
        if self._abandoned:
            self._rouse()

    def is_accepted(self, call: Call) -> bool:
        ticket = self._tickets.open.get(call)
        return bool(call.entry or (ticket and ticket.entry))

    def look_at(self, request_id: str | None = None) -> None:
        """Read the record of one request that is waited for, or of all of them."""
        with self._lock:
            tickets = self._tickets.open.values()
            self._tickets.to_look_at |= {t: None for t in tickets if request_id in (None, t.id)}
        self._work.set()

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._tickets.add(_emptied(self._new))
            self._tickets.fail(self._tickets.open.values(), errors.closed)
        self._work.set()

    def join(self, deadline: float) -> None:
        """After `close`, give the thread until `deadline` to cancel what was left."""
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join(deadline - time.monotonic())

    def _rouse(self) -> None:
        if self._thread is None:
            with self._lock:
                if self._thread is None and not self._closed.is_set():
                    self._thread = threading.Thread(target=self._run, name="tensorq", daemon=True)
                    self._thread.start()
        self._work.set()

    def _run(self) -> None:
        with Listener(self._inbox, self._deliver, self.look_at) as listener:
            self._serve(listener)
        with suppress(Unavailable, Refused):
            while not self.outage and (self._tickets.to_cancel or self._tickets.to_free):
                self._cancel_some()
                self._free_some()
            if not self.outage:
                self._inbox.delete()
                self.producer.forget_if_never_served()
        self._thread = None
        if self._new:  # It came while this thread was ending.
            self._rouse()

    def _serve(self, listener: Listener) -> None:
        tickets, failing_since, waits = self._tickets, None, pauses()
        while not self._closed.is_set():
            self._work.clear()
            began = time.monotonic()
            try:
                self._round(listener, began)
            except Unavailable as error:
                self.outage, failing_since = error, failing_since or began
                self._endure(error, failing_since)
                self._closed.wait(next(waits))
                continue
            except Exception as error:  # Whatever it is, no caller may be left waiting.
                is_refused = isinstance(error, Refused)
                kind = errors.BrokerUnavailable if is_refused else errors.TensorqError
                with self._lock:
                    tickets.fail(tickets.open.values(), partial(kind, str(error)))
                    tickets.to_cancel.clear()
            if failing_since:
                self.outage, failing_since, waits = None, None, pauses()
            if tickets.open or tickets.to_free or tickets.to_cancel:
                self._work.wait(self._pause())
            elif not self._work.wait(_IDLE_SECONDS):
                return

    def _round(self, listener: Listener, now: float) -> None:
        """One round trip for each kind of work that is due."""
        tickets = self._tickets
        late, abandoned = _emptied(self._late), _emptied(self._abandoned)
        with self._lock:
            tickets.add(new := _emptied(self._new))
            tickets.fail(self._tickets_of(abandoned), errors.closed)
            if now >= self._polling.due_at:
                due = self._polling.take_due(tickets.open.values(), now)
                tickets.to_look_at |= dict.fromkeys(due)
        if any(call.purpose != "submit" for call in new):
            listener.start()
        if tickets.to_send:
            self._submit_some(tickets.to_send)
        if tickets.without_room and now >= self._retry_at:
            self._submit_some(tickets.without_room)
        if tickets.to_look_at:
            with self._lock:
                taken = tickets.take_to_look_at()
            self._look(taken, [(t.looks + 1) % _CHECK_EVERY == 0 for t in taken])
        if tickets.to_fetch:
            self._fetch_some()
        if late:
            self._end_late(late)
        if tickets.to_cancel:
            self._cancel_some()
        if now >= self._tidy_at or len(tickets.to_free) >= _FREE_AT:
            self._free_some()
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_EVERY
            self._inbox.trim()

    def _pause(self) -> float:
        tickets = self._tickets
        if tickets.to_send or tickets.to_look_at or tickets.to_cancel:
            return 0
        if tickets.to_fetch:
            return 0.002
        due = min(self._polling.due_at, self._tidy_at)
        return (min(due, self._retry_at) if tickets.without_room else due) - time.monotonic()

    def _deliver(self, wake_ups: list[WakeUp]) -> None:
        with self._lock:
            for wake_up in wake_ups:
                self._tickets.note_wake_up(wake_up)
        if self._tickets.to_look_at:
            self._work.set()

    def _endure(self, error: Unavailable, failing_since: float) -> None:
        tickets = self._tickets
        limit = time.monotonic() - tickets.policy.patience(self._inspector.link.has_answered)
        with self._lock:
            spent = [t for t in tickets.open.values() if max(t.created, failing_since) <= limit]
            tickets.fail(spent, partial(errors.BrokerUnavailable, str(error)))
        self.look_at()

    def _submit_some(self, source: deque[Ticket]) -> None:
        tickets = self._tickets
        with self._lock:
            taken = tickets.take_to_send(source)
        if not taken:
            return
        try:
            replies = self.producer.submit(taken, tickets.policy.max_backlog)
        except Unavailable:
            with self._lock:
                tickets.note_no_reply(taken)
            raise
        with self._lock:
            tickets.note_replies(taken, replies)
        if source is tickets.without_room:
            if any(ticket.state != "unsent" for ticket in taken):
                self._room_pauses = pauses()
            self._retry_at = time.monotonic() + next(self._room_pauses)

    def _look(self, tickets: list[Ticket], check_entries: list[bool]) -> None:
        records = self.producer.look([ticket.id for ticket in tickets], check_entries)
        with self._lock:
            self._tickets.result_ttl_ms = self.producer.result_ttl_ms
            self._tickets.note_records(tickets, records)

    def _fetch_some(self) -> None:
        """Read large outputs: all that callers wait for, and a bounded amount ahead of them."""
        self._unread = [(call, size) for call, size in self._unread if call()]
        room, fetched = _UNREAD_BYTES - sum(size for _, size in self._unread), 0
        with self._lock:
            settled = list(self._tickets.to_fetch.items())
        for ticket, record in settled:
            if ticket.call.waiter is None and fetched + record.unread_bytes > room:
                continue
            if ticket.call.waiter is None:
                self._unread.append((weakref.ref(ticket.call), record.unread_bytes))
            whole = self.producer.with_outputs(ticket.id, record)
            with self._lock:
                self._tickets.note_records([ticket], [whole])
            if (fetched := fetched + record.unread_bytes) >= _ROUND_FETCH_BYTES:
                self._work.set()
                return

    def _end_late(self, calls: list[Call]) -> None:
        tickets = self._tickets
        waiting = [ticket for ticket in self._tickets_of(calls) if ticket.state == "waiting"]
        self._look(waiting, [True] * len(waiting))
        self._fetch_some()
        if not self._tickets_of(calls):
            return
        try:
            why = self._inspector.why_no_result(tickets.model)
        except Refused as error:
            why = str(error)
        with self._lock:
            late = self._tickets_of(calls)
            if any(ticket in tickets.without_room for ticket in late):
                why = f"it was not accepted, since {tickets.why_no_room}; {why}"
            tickets.give_up(late)
        try:
            self._cancel_some()  # Before the callers hear, so that what they see next is tidy.
        finally:
            message = f"no result in time: {why}"
            with self._lock:
                finish([t.call for t in late], [errors.WaitTimeout(message, t.id) for t in late])

    def _cancel_some(self) -> None:
        with self._lock:
            ids = [ticket.id for ticket in islice(self._tickets.to_cancel, TRIP_REQUESTS)]
        in_time = self.producer.cancel(ids) if ids else []
        with self._lock:
            self._tickets.note_cancelled(in_time)

    def _free_some(self) -> None:
        # It is not repeated if it fails, since the records expire by themselves.
        with self._lock:
            ids, self._tickets.to_free = self._tickets.to_free[:1000], self._tickets.to_free[1000:]
        if ids:
            with suppress(Refused):
                self.producer.free(ids)

    def _tickets_of(self, calls: list[Call]) -> list[Ticket]:
        return list(filter(None, map(self._tickets.open.get, dict.fromkeys(calls))))


def _emptied(queue: deque[T]) -> list[T]:
    """Take all that is there, while other threads may append more."""
    return [queue.popleft() for _ in range(len(queue))]
