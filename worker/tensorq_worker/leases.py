"""The entries that a worker really holds, and their way out: start, settle or hand-back."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from tensorq_broker.backoff import persist
from tensorq_broker.consumer import HANDED_BACK_MS, Consumer, Outcome, Run, Verdict
from tensorq_broker.entries import Entry
from tensorq_broker.keys import PRIORITIES, Priority

from . import log
from .meter import Meter
from .settings import Settings

T = TypeVar("T")

# Redis refuses a value over 512 MiB by closing the connection, which would look like an outage.
MAX_RESULT_BYTES = 256 * 2**20


class Leases:
    """Its calls wait an outage out, until `abandoned` is set."""

    def __init__(self, consumer: Consumer, settings: Settings, meter: Meter) -> None:
        self.abandoned = threading.Event()
        self.renew_every = min(settings.lease / 4, 1.0)
        self._consumer = consumer
        self._settings = settings
        self._meter = meter
        self._lock = threading.Lock()
        self._held: dict[Priority, set[str]] = {priority: set() for priority in PRIORITIES}
        self._renewed_at = time.monotonic()
        self._may_reclaim_from = 0.0

    def hold(self, entries: list[Entry], priority: Priority) -> list[Entry]:
        """Returns those that were not held already."""
        with self._lock:
            held = self._held[priority]
            new = [entry for entry in entries if entry.entry_id not in held]
            held.update([entry.entry_id for entry in new])
        return new

    def release(self, entries: Iterable[Entry]) -> None:
        with self._lock:
            for entry in entries:
                self._held[entry.priority].discard(entry.entry_id)

    def begin(self) -> None:
        """If Redis has just restarted, the other workers get a lease's time to come back."""
        self._renewed_at = now = time.monotonic()
        self._may_reclaim_from = now + self._settings.lease - self._consumer.server_uptime()

    def renew(self) -> None:
        """Call it every `renew_every`, once Redis has answered a heartbeat."""
        for priority, entry_ids in self._snapshot().items():
            if entry_ids:
                self._consumer.renew(priority, entry_ids)
        now, lease = time.monotonic(), self._settings.lease
        if now - self._renewed_at > lease / 2:
            # What kept this worker from renewing may have kept the others too.
            self._may_reclaim_from = now + lease
        self._renewed_at = now

    def reclaim_terms(self) -> tuple[int, float]:
        """The idle time, in ms, past which an entry may be taken, and until when that holds."""
        now, lease = time.monotonic(), self._settings.lease
        steady_until = self._renewed_at + lease / 2
        if self._may_reclaim_from <= now < steady_until:
            return round(lease * 1000), steady_until
        return HANDED_BACK_MS, now + lease

    def start(
        self, entries: Sequence[Entry], version: int, attempt: int = 1
    ) -> tuple[Run, list[Entry]]:
        """Takes entries of one priority. Returns those that may not run, which are dealt with."""
        now, verdicts = self._persist(
            partial(self._consumer.start, entries, version, self._settings.max_attempts, attempt)
        )
        arrivals = [entry.arrival_ms for i, entry in enumerate(entries) if i not in verdicts]
        self._meter.started(now, arrivals)
        if verdicts:
            self.release(entries[i] for i, verdict in verdicts.items() if verdict == "not_owned")
            owned = [(i, verdict) for i, verdict in verdicts.items() if verdict != "not_owned"]
            self.settle([self._failure(entries[i], verdict) for i, verdict in owned], Run())
        return Run(version, attempt, now), [entries[place] for place in verdicts]

    def settle(self, outcomes: Sequence[Outcome], run: Run) -> None:
        """Takes outcomes of one priority."""
        if sum([len(outcome.value) for outcome in outcomes]) <= MAX_RESULT_BYTES:
            self._settle(outcomes, run)
            return
        for entry, kind, value in outcomes:
            if len(value) > MAX_RESULT_BYTES:
                kind = "model_error"
                value = f"the outputs have {len(value):,} bytes; the limit is {MAX_RESULT_BYTES:,}"
            self._settle([Outcome(entry, kind, value)], run)

    def _settle(self, outcomes: Sequence[Outcome], run: Run) -> None:
        if not outcomes:
            return
        counters = self._meter.take_unreported()
        unsettled = self._persist(partial(self._consumer.settle, outcomes, run, counters))
        self.release([outcome.entry for outcome in outcomes])
        model = self._consumer.keys.name
        if unsettled:
            log.info("not_ours_to_settle", model=model, requests=len(unsettled))
            refused = set(map(id, unsettled))
            outcomes = [outcome for outcome in outcomes if id(outcome) not in refused]
        failures = [outcome for outcome in outcomes if not outcome.kind.startswith("outputs")]
        self._meter.settled(len(outcomes) - len(failures), [outcome.kind for outcome in failures])
        for entry, kind, message in failures:
            if kind in ("model_error", "worker_lost"):
                log.warning(kind, model=model, id=entry.request_id, message=message)

    def hand_back_unheld(self) -> int:
        """Includes entries whose claim's reply was lost."""
        return self._consumer.hand_back(keep=self._snapshot())

    def _snapshot(self) -> dict[Priority, list[str]]:
        with self._lock:
            return {priority: list(held) for priority, held in self._held.items()}

    def _persist(self, call: Callable[[], T]) -> T:
        return persist(call, give_up=self.abandoned.is_set)

    def _failure(self, entry: Entry, verdict: Verdict) -> Outcome:
        if verdict == "expired":
            waited = entry.options.expires_in_ms
            return Outcome(entry, "expired", f"no worker started it within {waited} ms")
        if verdict == "spent":
            attempts = self._settings.max_attempts
            message = f"its worker died or stalled in each of {attempts} attempt(s)"
            return Outcome(entry, "worker_lost", message)
        # Settling only drops such an entry: the record is another's.
        return Outcome(entry, "invalid_input", "its id was taken by an earlier request")
