"""The thread that reads one inbox, on one connection however many callers wait."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from tensorq_broker.errors import Malformed, Refused, Unavailable
from tensorq_broker.queue.inbox import Inbox, WakeUp
from tensorq_broker.transport.backoff import pauses

_BLOCK_MS = 1000


@dataclass
class Listener:
    """It only speeds waits up: whatever it misses, polling finds."""

    inbox: Inbox
    deliver: Callable[[list[WakeUp]], None]
    on_gap: Callable[[], None]  # Called when wake-ups may have been missed.

    def __post_init__(self) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="tensorq-listener", daemon=True)

    def start(self) -> None:
        """Safe to repeat."""
        if self._thread.ident is None:
            self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def _listen(self) -> None:
        waits = pauses()
        while not self._stopped.is_set():
            try:
                self.deliver(self.inbox.read(_BLOCK_MS))
                waits = pauses()
            except (Unavailable, Refused, Malformed):
                self._stopped.wait(next(waits))
                self.on_gap()
        self.inbox.link.drop_idle_connections()
