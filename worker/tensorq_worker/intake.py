"""Claiming from one stream, as much as there is room for, and checking each request alone."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from tensorq_broker.backoff import pauses
from tensorq_broker.consumer import Consumer, Run
from tensorq_broker.entries import Entry
from tensorq_broker.errors import Unavailable
from tensorq_broker.keys import Priority

from . import log
from .endpoint import Version
from .gate import Gate
from .handoff import Handoff
from .jobs import Job, admit, refusal
from .leases import Leases
from .meter import Meter
from .runner import Runner
from .scheduler import load_of

# A blocked claim cannot be interrupted, so a stop, a suspect or a hand-back waits this long.
_TICK = 0.2
_MAX_CLAIM = 2048


@dataclass
class Intake:
    priority: Priority
    consumer: Consumer
    leases: Leases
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
                suspects = self._fetch(rows, size) if rows else {}
            except Unavailable:
                self.stopping.wait(next(waits))
                continue
            waits = pauses()
            if suspects:
                self._run_alone(suspects)

    def _fetch(self, rows: int, size: int) -> dict[Entry, int]:
        with self.gate.claiming():
            if self.stopping.is_set():
                return {}
            if time.monotonic() >= self._reclaim_at:
                return self._reclaim(size)
            entry_bytes = max(self._entry_bytes, self._head_bytes)
            count = math.ceil(min(rows / self._entry_rows, size / entry_bytes, _MAX_CLAIM))
            block_ms = None if self._more_is_coming else round(_TICK * 1000)
            entries = self.consumer.claim(self.priority, count, block_ms)
            self._more_is_coming = len(entries) == count
            self._take_in(self.leases.hold(entries, self.priority))
            return {}

    def _reclaim(self, size: int) -> dict[Entry, int]:
        min_idle_ms, not_after = self.leases.reclaim_terms()
        count = min(4 * self._max_rows, _MAX_CLAIM)  # About all that a worker can have held.
        taken = self.consumer.reclaim(self.priority, min_idle_ms, count, size, not_after)
        self._head_bytes = taken.mean_entry_bytes
        unstarted = self.leases.hold(taken.unstarted, self.priority)
        suspects = {
            e: taken.suspects[e] for e in self.leases.hold([*taken.suspects], self.priority)
        }
        if unstarted or suspects:
            self.meter.reclaims += len(unstarted) + len(suspects)
            model = self.consumer.keys.name
            log.info("reclaimed", model=model, unstarted=len(unstarted), suspects=len(suspects))
            self._take_in(unstarted)
        else:
            self._reclaim_at = time.monotonic() + _TICK
        return suspects

    def _take_in(self, entries: list[Entry]) -> None:
        if self.stopping.is_set():
            self.leases.release(entries)  # To be handed back.
            return
        jobs = self._admit(entries)
        if jobs:
            self._entry_rows = sum([load_of(job, self._max_rows) for job in jobs]) / len(jobs)
            self._entry_bytes = max([job.size for job in jobs])
        self.handoff.add(jobs, self.priority, self._more_is_coming)

    def _admit(self, entries: list[Entry]) -> list[Job]:
        version, now, jobs, refusals = self.current(), self.consumer.now(), [], []
        with self.meter.under_way():
            for entry in entries:
                try:
                    jobs.append(admit(entry, version, now))
                except Exception as problem:  # Whatever checking it raises, it is this one's fault.
                    refusals.append(refusal(entry, problem))
        self.leases.settle(refusals, Run())
        return jobs

    def _run_alone(self, suspects: dict[Entry, int]) -> None:
        with self.gate.alone():
            for entry, attempts in suspects.items():
                if self.stopping.is_set():
                    self.leases.release([entry])
                    continue
                # Started before it is decoded, so that a death in decoding counts as an attempt.
                run, refused = self.leases.start([entry], self.current().number, attempts + 1)
                for job in [] if refused else self._admit([entry]):
                    self.runner.run_suspect(job, run, self._max_rows)
