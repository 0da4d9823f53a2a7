"""The thread that reads one inbox, on one connection however many callers wait."""

import threading
from collections.abc import Callable

from tensorq_broker.errors import Refused, Unavailable
from tensorq_broker.queue.producer import Producer, WakeUp
from tensorq_broker.transport.backoff import pauses

from .tickets import Ticket, Waiting

_BLOCK_MS = 1000
_START = "0-0"


class Listener:
    """Only speeds waits up: whatever it misses, the channel's polling finds."""

    def __init__(
        self,
        producer: Producer,
        inbox: str,
        waiting: Waiting,
        finish: Callable[[list[Ticket]], None],
        look_at: Callable[[list[Ticket]], None],
    ) -> None:
        self.read_up_to = _START
        self._producer = producer
        self._inbox = inbox
        self._waiting = waiting
        self._finish = finish
        self._look_at = look_at
        self._needed = threading.Event()
        self._stopped = threading.Event()
        threading.Thread(target=self._listen, name="tensorq-listener", daemon=True).start()

    def rouse(self) -> None:
        if not self._needed.is_set():
            self._needed.set()

    def stop(self) -> None:
        self._stopped.set()
        self._needed.set()

    def _listen(self) -> None:
        waits = pauses()
        while self._needed.wait() and not self._stopped.is_set():
            try:
                self.read_up_to, wake_ups = self._producer.read_inbox(
                    self._inbox, self.read_up_to, _BLOCK_MS
                )
            except (Unavailable, Refused):
                self.read_up_to = _START  # The next server's ids may be lower.
                self._stopped.wait(next(waits))
                self._look_at(self._waiting.all())
                wake_ups = []
            if wake_ups:
                waits = pauses()
                for wake_up in wake_ups:
                    self._deliver(wake_up)
            else:
                self._needed.clear()
                if self._waiting or self._stopped.is_set():
                    self._needed.set()

    def _deliver(self, wake_up: WakeUp) -> None:
        tickets = self._waiting.of(wake_up.ids)
        if not tickets:
            return
        shared, answered, to_fetch = wake_up.shared, [], []
        results = wake_up.results()
        for ticket in tickets:
            if ticket.until_accepted:
                continue
            # A caller's own id may have had an earlier life, so its record must be read.
            if results and ticket.has_own_id:
                ticket.tensors, ticket.record = results[ticket.id], shared
                if ticket.entry:  # Else the submit's reply, on its way, finishes it.
                    answered.append(ticket)
            else:
                to_fetch.append(ticket)
        self._finish(answered)
        self._look_at(to_fetch)
