"""Claiming as many entries from one stream as there is room for, and passing them on checked."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from tensorq_broker.errors import Unavailable
from tensorq_broker.queue.bundles import Bundle
from tensorq_broker.queue.consumer import Consumer
from tensorq_broker.queue.keys import Priority
from tensorq_broker.queue.settling import UNSTARTED, Attempt, Outcome
from tensorq_broker.transport.backoff import pauses

from ..admission.lineup import Lineup
from ..admission.requests import Checked
from ..admission.served import Version
from ..batching.handoff import Handoff
from ..batching.scheduler import load_of
from ..execution.attempts import Attempts
from ..execution.gate import Gate
from ..execution.leases import Leases
from ..execution.runner import Runner
from ..telemetry import log
from ..telemetry.meter import Meter
from .appetite import Appetite
from .fetching import Claimed, Fetcher
from .strays import pass_on
from .suspects import Suspects

# A blocked claim cannot be interrupted, so a stop or an expired lease may go unnoticed this long.
_TICK = 0.2
_SHORT_TICK = 0.025
_MIN_RECLAIM = 8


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
    current_lineup: Callable[[], Lineup]
    stopping: threading.Event

    def __post_init__(self) -> None:
        self._settings = self.current_lineup().serving.settings
        self._suspects = Suspects(self._settings)
        self._fetcher = Fetcher(self.consumer, self.leases, self._settings.max_request_bytes)
        self._appetite = Appetite(self._settings.max_batch_size, self._settings.max_request_bytes)
        self._more_is_coming = True
        self._is_recovering = False  # The last reclaim found entries, so there may be more.
        self._reclaim_at = 0.0
        self.handoff.add([], self.priority, more_is_coming=True)

    def run(self) -> None:
        waits = pauses()
        while not self.stopping.is_set():
            try:
                self._recover()
                rows, size = self.handoff.wait_for_room(self.priority, self._tick())
                if rows and not self.stopping.is_set():
                    self._take_more(rows, size - self._suspects.size)
                waits = pauses()
            except Unavailable:
                self.stopping.wait(next(waits))
        self._fetcher.release()
        while self._suspects:
            self.leases.release(self._suspects.take()[0])

    def _tick(self) -> float:
        return _SHORT_TICK if self._is_recovering or self._suspects else _TICK

    def _take_more(self, rows: int, size: int) -> None:
        if size > 0 and self._fetcher.has_work():
            self._take_in(self._fetcher.fetch(size))
        elif size > 0 and not self._fetcher.is_full:
            self._claim(rows, size)
        else:
            self._more_is_coming = False
            self._take_in([])
            self.stopping.wait(_SHORT_TICK)

    def _claim(self, rows: int, size: int) -> None:
        speed, was_empty = self.handoff.rows_a_second, not self._more_is_coming
        count = self._appetite.count(rows, size, speed, was_empty)
        # Behind a long request this only polls, so that a worker with less to do is served first.
        is_polling = self.handoff.has_long_request(self.priority)
        bundles = self.consumer.claim(
            self.priority, count, None if is_polling else self._block_ms()
        )
        self._more_is_coming = sum(map(len, bundles)) == count
        self._take_in(list(map(_as_claimed, self.leases.hold(bundles))))
        if self._more_is_coming and self.handoff.is_idle():
            self._appetite.note_starved(count)
        if is_polling and not bundles:
            self.stopping.wait(_SHORT_TICK)

    def _block_ms(self) -> int | None:
        """While more seems to be coming, other work waits to hear whether it is."""
        if not self._more_is_coming:
            return round(self._tick() * 1000)
        # With none waiting, a short block saves the round trip that would find the stream empty.
        return round(_SHORT_TICK * 1000) if self.handoff.is_empty() else None

    def _take_in(self, claimed: list[Claimed]) -> None:
        """Check new requests and hand them off. Suspects, and entries with payloads, come later."""
        if self.stopping.is_set():
            self.leases.release(bundle for bundle, _ in claimed)  # They are handed back.
            return
        requests: list[Checked] = []
        bundles = []
        for bundle, attempts in self._fetcher.sort_out(claimed):
            if attempts is None:
                bundles.append(bundle)
            elif bundle.options.parts:  # Its client sends the parts again, as suspects.
                lost = Outcome.failure(bundle, "worker_lost", "the pack's worker died or stalled")
                self.attempts.settle([lost], UNSTARTED)
            else:
                self._suspects.add([(one, attempts) for one in bundle.each()])
        if bundles:
            lineup = self.current_lineup()
            for version, own in self._route(bundles, lineup).items():
                with self.gate:
                    requests += self._admit(own, version, lineup)
            self._appetite.entry_bytes = max([max(map(len, bundle.inputs)) for bundle in bundles])
        if requests:
            max_rows = self._settings.max_batch_size
            loads = [(load_of(request, max_rows), len(request.bundle)) for request in requests]
            self._appetite.note_rows(loads, time.monotonic())
        self.handoff.add(requests, self.priority, self._more_is_coming or self._fetcher.has_work())

    def _route(self, bundles: list[Bundle], lineup: Lineup) -> dict[Version, list[Bundle]]:
        routes, strays = lineup.route(bundles)
        if strays:
            self.attempts.settle(pass_on(strays, lineup, self.consumer, self.leases), UNSTARTED)
        return routes

    def _admit(self, bundles: list[Bundle], version: Version, lineup: Lineup) -> list[Checked]:
        with self.meter.timer:
            requests, failures = lineup.admit(bundles, version, self.consumer.now())
        for is_named, alike in groupby(failures, lambda each: bool(each.bundle.options.version)):
            self.attempts.settle(alike, Attempt(version.number if is_named else lineup.serve))
        return requests

    def _recover(self) -> None:
        """Take over entries whose lease has run out, and start the next group of suspects."""
        is_due = time.monotonic() >= self._reclaim_at
        if not (is_due or self._is_recovering or self._suspects):
            return
        # One group at a time, which leaves the rest to other workers.
        count = max(self._suspects.group_size(2), _MIN_RECLAIM)
        while not self.stopping.is_set():
            room = self.handoff.room_to_reclaim(self.priority) - self._suspects.size
            room = 0 if self._fetcher.has_work() else room
            wanted = max(0, count - len(self._suspects)) if room > 0 else 0
            if not ((wanted or is_due) and self._reclaim(wanted, room)):
                break
            is_due = False
        if self._suspects and self.handoff.room_to_reclaim(self.priority):
            self._start_suspects(*self._suspects.take())

    def _reclaim(self, count: int, size: int) -> bool:
        min_idle_ms, not_after = self.leases.reclaim_terms()
        taken = self.consumer.reclaim(self.priority, min_idle_ms, count, size, not_after)
        self._reclaim_at = time.monotonic() + _TICK
        self._appetite.stream_entries = taken.stream_entries
        self._appetite.stream_bytes = taken.stream_bytes
        unstarted = self.leases.hold(taken.unstarted)
        suspects = [(one, attempts) for one, attempts in taken.suspects if self.leases.hold([one])]
        has_found = bool(unstarted or suspects)
        if count:
            self._is_recovering = has_found
        if has_found:
            model, count = self.consumer.keys.name, sum(map(len, unstarted))
            self.meter.reclaims += count + len(suspects)
            log.info("reclaimed", model=model, unstarted=count, suspects=len(suspects))
            self._more_is_coming = True
            self._take_in([*suspects, *map(_as_claimed, unstarted)])
        if taken.unused_payloads and self.priority == "low":  # This intake can best afford a wait.
            self.consumer.payloads.sweep()
        return has_found

    def _start_suspects(self, suspects: list[Bundle], number: int) -> None:
        if number == self._settings.max_attempts:
            with self.gate.alone():
                for request in self._start_and_admit(suspects, number):
                    self.runner.run_alone(request, self.stopping.is_set)
        else:
            with self.gate:
                requests = self._start_and_admit(suspects, number)
            self.handoff.add(requests, self.priority, self._more_is_coming)

    def _start_and_admit(self, suspects: list[Bundle], number: int) -> list[Checked]:
        """Suspects start before they are decoded, so that a death in decoding is an attempt."""
        if self.stopping.is_set():
            self.leases.release(suspects)
            return []
        lineup, requests = self.current_lineup(), []
        for version, own in self._route(suspects, lineup).items():
            attempt, refused = self.attempts.start(own, version.number, number)
            started = [one for one in own if one.entry_ids[0] not in refused]
            for request in self._admit(started, version, lineup):
                request.attempt, refused = attempt, ()
                if (other := request.served.version) != version.number:  # The canary declined it.
                    request.attempt, refused = self.attempts.start([request.bundle], other, number)
                requests += [] if refused else [request]
        return requests


def _as_claimed(bundle: Bundle) -> Claimed:
    """An unstarted entry is a suspect only if it has spent attempts before, as part of a pack."""
    return bundle, bundle.options.attempts or None
