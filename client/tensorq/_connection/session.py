"""The one implementation behind both clients. They differ only in how they wait for a ticket."""

import itertools
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from tensorq_broker.admin.inspector import Inspector
from tensorq_broker.admin.status import Status
from tensorq_broker.errors import Malformed, Refused, Unavailable
from tensorq_broker.queue.keys import Priority
from tensorq_broker.queue.producer import digest_of, pack_terms
from tensorq_broker.transport.address import Address
from tensorq_broker.transport.backoff import persist
from tensorq_broker.transport.link import Link
from tensorq_broker.wire import codec
from tensorq_broker.wire.signatures import Signature

from .. import _errors as errors
from .._errors import InvalidInput, TensorqError
from .arguments import options_of, output_names, terms_of, valid_name
from .channel import Channel, Policy
from .tickets import Ticket

T = TypeVar("T")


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
                if valid_name("model name", model) not in self._channels:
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
        return terms_of(self._inbox, signature, output_names(outputs), priority, expires_in, None)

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
        asked = (self._inbox, signature, output_names(outputs), priority, expires_in, result_ttl)
        ticket = self.ticket(inputs, terms_of(*asked))
        ticket.until_accepted, ticket.result_ttl = True, result_ttl
        if request_id is not None:
            options = options_of(*asked)
            ticket.id, ticket.has_own_id = valid_name("id", request_id), False
            try:
                ticket.terms = pack_terms(options, priority, digest_of(ticket.inputs, options))
            except Malformed as error:
                raise InvalidInput(str(error), request_id) from None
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
