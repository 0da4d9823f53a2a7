"""What the two clients share, besides their session."""

from tensorq_broker.errors import Malformed
from tensorq_broker.queue.keys import DEFAULT_NAMESPACE, checked_name
from tensorq_broker.queue.records import State
from tensorq_broker.transport.address import parse_address
from tensorq_broker.wire import codec

from . import _errors as errors
from ._connection.arguments import valid_name
from ._connection.channel import Channel, Policy
from ._connection.session import Session
from ._connection.tickets import Ticket
from ._errors import InvalidInput, TensorqError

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


class BaseHandle:
    def __init__(
        self, session: Session, model: str, id: str, accepted: Ticket | None = None
    ) -> None:
        self.model = valid_name("model name", model)
        self.id = valid_name("id", id)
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
