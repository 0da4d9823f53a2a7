"""Which records to read although no wake-up came. Polling costs Redis the same for any backlog."""

from collections import deque
from collections.abc import Collection
from itertools import islice

from .tickets import Ticket

_EVERY = 0.5
_QUICKEST = 0.02
# The oldest tickets are the next to settle, so they are polled often. The others take turns.
_OLDEST, _OTHERS_AT_ONCE = 64, 100


class Polling:
    def __init__(self) -> None:
        self.due_at = 0.0
        self._others: deque[Ticket] = deque()
        self._others_at = 0.0

    def take_due(self, tickets: Collection[Ticket], now: float) -> list[Ticket]:
        oldest = list(islice(tickets, _OLDEST))
        is_woken = all(ticket.call.id_is_generated for ticket in oldest)
        self.due_at = now + (_EVERY / 2 if is_woken else _QUICKEST)
        due = [ticket for ticket in oldest if now >= _next_look(ticket)]
        if now >= self._others_at:
            self._others_at = now + _EVERY
            others = self._others = self._others or deque(islice(tickets, _OLDEST, None))
            taken = [others.popleft() for _ in range(min(len(others), _OTHERS_AT_ONCE))]
            due += [ticket for ticket in taken if now >= _next_look(ticket)]
        return due


def _next_look(ticket: Ticket) -> float:
    looked_at = max(ticket.looked_at, ticket.created)
    if ticket.call.id_is_generated:
        return looked_at + _EVERY
    # Its wake-up may go to another client, so a poll may be the only way to hear of it.
    return looked_at + min((looked_at - ticket.created) / 4, _EVERY)
