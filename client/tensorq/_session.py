"""The one implementation behind both clients. They differ only in how they wait for a ticket."""

import itertools
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

from tensorq_broker import codec
from tensorq_broker.address import Address, parse_address
from tensorq_broker.backoff import persist
from tensorq_broker.entries import MAX_DURATION_MS, Options
from tensorq_broker.errors import Malformed, Refused, Unavailable, brief
from tensorq_broker.inspector import Inspector
from tensorq_broker.keys import DEFAULT_NAMESPACE, PRIORITIES, Priority, checked_name
from tensorq_broker.link import Link
from tensorq_broker.producer import digest_of, pack_terms
from tensorq_broker.records import State
from tensorq_broker.signatures import Signature
from tensorq_broker.status import Status

from . import _errors as errors
from ._channel import Channel, Policy
from ._errors import InvalidInput, TensorqError
from ._tickets import Ticket

T = TypeVar("T")

# How long a wait that has timed out gives Redis for the last look and the explanation.
LAST_CALL_SECONDS = 1.0


class BaseClient:
    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str = DEFAULT_NAMESPACE,
        tls_verify: bool = True,
        max_backlog: int = 100_000,
        max_request_bytes: int = codec.MAX_REQUEST_BYTES,
        resubmit: bool = True,
        reconnect_timeout: float = 30.0,
    ) -> None:
        """Does no I/O. With no `url`: TENSORQ_URL, else REDIS_URL, else localhost."""
        if min(max_backlog, max_request_bytes) < 1 or not reconnect_timeout >= 0:
            raise InvalidInput(
                "max_backlog and max_request_bytes must be at least 1, reconnect_timeout at least 0"
            )
        try:
            address = parse_address(url, tls_verify=tls_verify)
            checked_name("namespace", namespace)
        except Malformed as error:
            raise InvalidInput(str(error)) from None
        policy = Policy(max_backlog, resubmit, reconnect_timeout)
        self._session = Session(address, namespace, policy, max_request_bytes)

    def __repr__(self) -> str:
        session = self._session
        return f"<{type(self).__name__} {session.address} namespace={session.namespace}>"


class Session:
    def __init__(
        self, address: Address, namespace: str, policy: Policy, max_request_bytes: int
    ) -> None:
        self.address = address
        self.namespace = namespace
        self.max_request_bytes = max_request_bytes
        self._policy = policy
        self._begin()
        _sessions.add(self)

    def _begin(self) -> None:
        self._lock = threading.Lock()
        self._inbox = secrets.token_hex(8)
        self._serial = itertools.count(1)
        self._channels: dict[str, Channel] = {}
        self._inspector = Inspector(Link(self.address), self.namespace)
        # Also runs when the session is collected, or the process exits.
        self._finalizer = weakref.finalize(self, _shut, self._channels, self._inspector.link)

    def after_fork(self) -> None:
        """The parent's threads are gone here, and its connections and inbox are not ours."""
        if self._finalizer.detach():
            self._begin()

    def twin(self) -> "Session":
        """Another to the same Redis, which can be closed by itself."""
        return Session(self.address, self.namespace, self._policy, self.max_request_bytes)

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def channel(self, model: str) -> Channel:
        channel = self._channels.get(model)
        if channel is None:
            with self._lock:
                if not self._finalizer.alive:
                    raise errors.closed()
                if _name("model name", model) not in self._channels:
                    self._channels[model] = Channel(
                        self._inspector, model, self._inbox, self._policy
                    )
                channel = self._channels[model]
        return channel

    def terms(
        self,
        signature: str | None,
        outputs: Sequence[str] | None,
        priority: Priority,
        expires_in: float | None,
    ) -> bytes:
        return _terms(self._inbox, signature, _output_names(outputs), priority, expires_in, None)

    def ticket(self, inputs: object, terms: bytes) -> Ticket:
        try:
            payload = codec.encode_inputs(inputs)
        except Malformed as error:
            raise InvalidInput(str(error)) from None
        if len(payload) > self.max_request_bytes:
            raise InvalidInput(
                f"the request has {len(payload):,} bytes; the limit is "
                f"max_request_bytes={self.max_request_bytes}"
            )
        return Ticket(f"{self._inbox}-{next(self._serial)}", payload, terms)

    def submission(
        self,
        inputs: object,
        request_id: str | None,
        signature: str | None,
        outputs: Sequence[str] | None,
        priority: Priority,
        expires_in: float | None,
        result_ttl: float | None,
    ) -> Ticket:
        asked = (self._inbox, signature, _output_names(outputs), priority, expires_in, result_ttl)
        ticket = self.ticket(inputs, _terms(*asked))
        ticket.until_accepted, ticket.result_ttl = True, result_ttl
        if request_id is not None:
            options = _options(*asked)
            ticket.id, ticket.has_own_id = _name("id", request_id), False
            ticket.terms = pack_terms(options, priority, digest_of(ticket.inputs, options))
        return ticket

    def describe(self, model: str) -> dict[str, Signature]:
        signatures = self.ask(lambda inspector: inspector.signatures(model))
        if signatures is None:
            raise TensorqError(self.ask(lambda inspector: inspector.never_served(model)))
        return signatures

    def status(self, model: str) -> Status:
        return self.ask(lambda inspector: inspector.status(model))

    def ask(self, question: Callable[[Inspector], T], request_id: str | None = None) -> T:
        """Call Redis from this thread, riding out an outage."""
        if not self._finalizer.alive:
            raise errors.closed(request_id)
        inspector, began = self._inspector, time.monotonic()

        def give_up() -> bool:
            is_spent = time.monotonic() - began >= self._policy.patience(inspector)
            return is_spent or not self._finalizer.alive

        try:
            return persist(lambda: question(inspector), give_up)
        except (Unavailable, Refused) as error:
            raise errors.BrokerUnavailable(str(error), request_id) from None
        except Malformed as error:
            raise InvalidInput(str(error), request_id) from None


class BaseHandle:
    def __init__(
        self, session: Session, model: str, id: str, accepted: Ticket | None = None
    ) -> None:
        self.model = _name("model name", model)
        self.id = _name("id", id)
        self._session = session
        self._entry = accepted.entry if accepted else ""
        self._has_own_id = bool(accepted and accepted.has_own_id)
        self._settled: Ticket | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.model} {self.id}>"

    def _watch(self) -> Ticket:
        if self._settled and self._settled.record:
            return self._settled
        ticket = self._settled = Ticket(self.id)
        ticket.entry, ticket.has_own_id = self._entry, self._has_own_id
        return self._session.channel(self.model).open(ticket)

    def _state(self) -> State:
        if self._settled and self._settled.record:
            return self._settled.record.state
        producer = self._session.channel(self.model).producer
        (record,) = self._session.ask(lambda _: producer.look([self.id], [True]), self.id)
        if record is None or self._entry not in ("", record.entry):
            raise errors.unknown(self.model, self.id)
        return record.state

    def _cancel(self) -> bool:
        channel = self._session.channel(self.model)
        if self._entry and not self._has_own_id:  # The id may be another request's by now.
            try:
                if (state := self._state()) != "queued":
                    return state == "cancelled"
            except errors.UnknownRequest:
                return False
        (in_time,) = self._session.ask(lambda _: channel.producer.cancel([self.id]), self.id)
        channel.nudge(self.id)
        return in_time


def map_ticket(session: Session, channel: Channel, inputs: object, terms: bytes) -> Ticket:
    """An item that cannot be sent becomes a failed ticket, so that it keeps its place."""
    try:
        ticket = session.ticket(inputs, terms)
    except InvalidInput as error:
        ticket = Ticket("")
        ticket.error, ticket.done = error, True
        return ticket
    ticket.waits_for_room = True
    return channel.open(ticket)


def silence(channel: Channel, ticket: Ticket) -> TensorqError:
    """The error for a wait that timed out while Redis gave no answer either."""
    cause = str(channel.outage or "Redis is not answering")
    if ticket.entry:
        return errors.WaitTimeout(f"no result in time: {cause}", ticket.id)
    return errors.BrokerUnavailable(cause, ticket.id)


def check_limits(timeout: float | None, max_in_flight: int = 1) -> None:
    if timeout is not None and not timeout >= 0:
        raise InvalidInput(
            f"timeout is {timeout}; use seconds, 0 to poll, or None to wait for ever"
        )
    if max_in_flight < 1:
        raise InvalidInput(f"max_in_flight is {max_in_flight}; it must be at least 1")


def _name(what: str, name: str) -> str:
    try:
        return checked_name(what, name)
    except Malformed as error:
        raise InvalidInput(str(error)) from None


def _output_names(outputs: Sequence[str] | None) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    names = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    if not names or not all(isinstance(name, str) and "," not in name for name in names):
        raise InvalidInput(f"outputs is {brief(outputs)}; use a list of names without commas")
    return names


def _options(
    inbox: str,
    signature: str | None,
    outputs: tuple[str, ...] | None,
    priority: Priority,
    expires_in: float | None,
    result_ttl: float | None,
) -> Options:
    if priority not in PRIORITIES:
        raise InvalidInput(f"priority is {brief(priority)}; use 'normal' or 'low'")
    expires_in_ms = _milliseconds("expires_in", expires_in, least=0)
    return Options(
        signature, outputs, expires_in_ms, _milliseconds("result_ttl", result_ttl, 1), inbox
    )


@lru_cache(maxsize=256)
def _terms(
    inbox: str,
    signature: str | None,
    outputs: tuple[str, ...] | None,
    priority: Priority,
    expires_in: float | None,
    result_ttl: float | None,
) -> bytes:
    return pack_terms(
        _options(inbox, signature, outputs, priority, expires_in, result_ttl), priority
    )


def _milliseconds(name: str, seconds: float | None, least: int) -> int | None:
    if seconds is None:
        return None
    if not isinstance(seconds, int | float) or not least <= seconds * 1000 <= MAX_DURATION_MS:
        raise InvalidInput(
            f"{name} is {brief(seconds)}; use seconds, from {least / 1000} to ten years"
        )
    return math.ceil(seconds * 1000)


def _shut(channels: dict[str, Channel], link: Link) -> None:
    for channel in channels.values():
        channel.close()
    link.close()


def _after_fork() -> None:
    for session in list(_sessions):
        session.after_fork()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
