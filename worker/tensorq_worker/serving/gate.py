"""Lets a suspect have the whole process to itself, whatever else the worker serves."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..batching.handoff import Handoff


class Gate:
    def __init__(self) -> None:
        self.handoffs: list[Handoff] = []
        self._changed = threading.Condition()
        self._claiming = 0
        self._wanted_alone = 0
        self._alone = threading.Lock()

    @contextmanager
    def claiming(self) -> Iterator[None]:
        with self._changed:
            while self._wanted_alone:
                self._changed.wait()
            self._claiming += 1
        try:
            yield
        finally:
            with self._changed:
                self._claiming -= 1
                if self._wanted_alone:
                    self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Entered once nothing is being claimed, and all that was held is settled."""
        with self._changed:
            self._wanted_alone += 1
            self._changed.wait_for(lambda: not self._claiming)
        try:
            with self._alone, ExitStack() as flushes:
                for handoff in self.handoffs:
                    flushes.enter_context(handoff.flushing())
                for handoff in self.handoffs:
                    handoff.wait_until_quiet(None)
                yield
        finally:
            with self._changed:
                self._wanted_alone -= 1
                self._changed.notify_all()
