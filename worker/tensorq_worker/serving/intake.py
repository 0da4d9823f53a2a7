"""Claiming from one stream, as much as there is room for, and taking it in."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from tensorq_broker.errors import Unavailable
from tensorq_broker.queue.bundles import Bundle
from tensorq_broker.queue.consumer import Attempt, Consumer
from tensorq_broker.queue.keys import Priority
from tensorq_broker.transport.backoff import pauses

from ..admission.requests import Checked, admit
from ..admission.served import Version
from ..batching.handoff import Handoff
from ..batching.scheduler import load_of
from ..execution.attempts import Attempts
from ..execution.leases import Leases
from ..execution.runner import Runner
from ..telemetry import log
from ..telemetry.meter import Meter
from .gate import Gate

# A blocked claim cannot be interrupted, so a stop, a suspect or a hand-back waits this long.
_TICK = 0.2
_SHORT_BLOCK_MS = 25
_MAX_CLAIM = 2048


@dataclass
class Intake:
    priority: Priority
    consumer: Consumer
    leases: Leases
    attempts: Attempts
    handoff: Handoff
    runner: Runner
    gate: Gate
    meter: Meter
    current: Callable[[], Version]
    stopping: threading.Event

    def __post_init__(self) -> None:
        self._max_rows = self.current().settings.max_batch_size
        # What an entry is expected to bring. Until one is seen, they are claimed singly.
        self._entry_rows, self._entry_bytes, self._head_bytes = float(self._max_rows), 1, 0
        self._more_is_coming = True
        self._reclaim_at = 0.0
        self.handoff.add([], self.priority, more_is_coming=True)

    def run(self) -> None:
        waits = pauses()
        while not self.stopping.is_set():
            rows, size = self.handoff.wait_for_room(self.priority, _TICK)
            try:
                suspects = self._fetch(rows, size) if rows else []
            except Unavailable:
                self.stopping.wait(next(waits))
                continue
            waits = pauses()
            if suspects:
                self._run_alone(suspects)

    def _fetch(self, rows: int, size: int) -> list[tuple[Bundle, int]]:
        with self.gate.claiming():
            if self.stopping.is_set():
                return []
            if time.monotonic() >= self._reclaim_at:
                return self._reclaim(size)
            entry_bytes = max(self._entry_bytes, self._head_bytes)
            count = math.ceil(min(rows / self._entry_rows, size / entry_bytes, _MAX_CLAIM))
            bundles = self.consumer.claim(self.priority, count, self._block_ms())
            self._more_is_coming = sum(map(len, bundles)) == count
            self._take_in(self.leases.hold(bundles))
            return []

    def _block_ms(self) -> int | None:
        """While more seems to be coming, other work waits to hear whether it is."""
        if not self._more_is_coming:
            return round(_TICK * 1000)
        # With none waiting, a short block saves the round trip that would find the stream empty.
        return _SHORT_BLOCK_MS if self.handoff.is_empty() else None

    def _reclaim(self, size: int) -> list[tuple[Bundle, int]]:
        min_idle_ms, not_after = self.leases.reclaim_terms()
        count = min(4 * self._max_rows, _MAX_CLAIM)  # About all that a worker can have held.
        taken = self.consumer.reclaim(self.priority, min_idle_ms, count, size, not_after)
        self._head_bytes = taken.mean_entry_bytes
        unstarted = self.leases.hold(taken.unstarted)
        suspects = [(one, attempts) for one, attempts in taken.suspects if self.leases.hold([one])]
        if unstarted or suspects:
            model, count = self.consumer.keys.name, sum(map(len, unstarted))
            self.meter.reclaims += count + len(suspects)
            log.info("reclaimed", model=model, unstarted=count, suspects=len(suspects))
            self._take_in(unstarted)
        else:
            self._reclaim_at = time.monotonic() + _TICK
        return suspects

    def _take_in(self, bundles: list[Bundle]) -> None:
        if self.stopping.is_set():
            self.leases.release(bundles)  # To be handed back.
            return
        requests = self._admit(bundles) if bundles else []
        if requests:
            load = sum([load_of(request, self._max_rows) for request in requests])
            self._entry_rows = load / sum([len(request.bundle) for request in requests])
            self._entry_bytes = max([len(request.bundle.inputs[0]) for request in requests])
        self.handoff.add(requests, self.priority, self._more_is_coming)

    def _admit(self, bundles: list[Bundle]) -> list[Checked]:
        with self.meter.timer:
            requests, refusals = admit(bundles, self.current(), self.consumer.now())
        if refusals:
            self.attempts.settle(refusals, Attempt())
        return requests

    def _run_alone(self, suspects: list[tuple[Bundle, int]]) -> None:
        with self.gate.alone():
            for one, attempts in suspects:
                if self.stopping.is_set():
                    self.leases.release([one])
                    continue
                # Started before it is decoded, so that a death in decoding counts as an attempt.
                run, refused = self.attempts.start([one], self.current().number, attempts + 1)
                for request in [] if refused else self._admit([one]):
                    self.runner.run_suspect(request, run, self._max_rows)
