"""The entries that a worker really holds, and their way out: start, settle or hand-back."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from tensorq_broker.queue.bundles import Bundle
from tensorq_broker.queue.consumer import HANDED_BACK_MS, Consumer, Outcome, Run, Verdict
from tensorq_broker.queue.keys import PRIORITIES, Priority
from tensorq_broker.queue.records import ErrorCode
from tensorq_broker.transport.backoff import persist

from ..config.settings import Settings
from ..telemetry import log
from ..telemetry.meter import Meter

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

    def hold(self, bundles: Iterable[Bundle]) -> list[Bundle]:
        """Returns what was not held already."""
        new = []
        with self._lock:
            for bundle in bundles:
                held = self._held[bundle.priority]
                new += [bundle] if held.isdisjoint(bundle.entry_ids) else bundle.without(held)
                held.update(bundle.entry_ids)
        return new

    def release(self, bundles: Iterable[Bundle]) -> None:
        with self._lock:
            for bundle in bundles:
                self._held[bundle.priority].difference_update(bundle.entry_ids)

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
        self, bundles: Sequence[Bundle], version: int, attempt: int = 1
    ) -> tuple[Run, Collection[str]]:
        """For one priority. Returns the entries that may not run, which are dealt with."""
        now, verdicts = self._persist(
            partial(self._consumer.start, bundles, version, self._settings.max_attempts, attempt)
        )
        if verdicts:
            self._drop([one for bundle in bundles for one in bundle.each()], verdicts)
            bundles = [part for bundle in bundles for part in bundle.without(verdicts)]
        self._meter.started(now, [each for bundle in bundles for each in bundle.arrivals()])
        return Run(version, attempt, now), verdicts

    def settle(self, outcomes: Sequence[Outcome], run: Run) -> None:
        """Takes outcomes of one priority."""
        if sum([sum(map(len, outcome.values)) for outcome in outcomes]) <= MAX_RESULT_BYTES:
            self._settle(outcomes, run)
            return
        for bundle, kind, values in outcomes:
            for one, value in zip(bundle.each(), values, strict=True):
                outcome = Outcome(one, kind, [value])
                if len(value) > MAX_RESULT_BYTES:
                    size = f"{len(value):,} bytes; the limit is {MAX_RESULT_BYTES:,}"
                    outcome = Outcome.failure(one, "model_error", f"the outputs have {size}")
                self._settle([outcome], run)

    def _settle(self, outcomes: Sequence[Outcome], run: Run) -> None:
        if not outcomes:
            return
        counters = self._meter.take_unreported()
        unsettled = self._persist(partial(self._consumer.settle, outcomes, run, counters))
        self.release([outcome.bundle for outcome in outcomes])
        model = self._consumer.keys.name
        if unsettled:
            log.info("not_ours_to_settle", model=model, requests=len(unsettled))
        for bundle, kind, values in outcomes:
            for part in bundle.without(unsettled) if unsettled else [bundle]:
                self._meter.settled("done" if kind.startswith("outputs") else kind, len(part))
                if kind in ("model_error", "worker_lost"):
                    for request_id in part.request_ids:
                        log.warning(kind, model=model, id=request_id, message=values[0].decode())

    def hand_back_unheld(self) -> int:
        """Includes entries whose claim's reply was lost."""
        return self._consumer.hand_back(keep=self._snapshot())

    def _snapshot(self) -> dict[Priority, list[str]]:
        with self._lock:
            return {priority: list(held) for priority, held in self._held.items()}

    def _persist(self, call: Callable[[], T]) -> T:
        return persist(call, give_up=self.abandoned.is_set)

    def _drop(self, singles: list[Bundle], verdicts: Mapping[str, Verdict]) -> None:
        failures = []
        for one in singles:
            verdict = verdicts.get(one.entry_ids[0])
            if verdict == "not_owned":
                self.release([one])
            elif verdict:
                failures.append(Outcome.failure(one, *self._failure(one, verdict)))
        self.settle(failures, Run())

    def _failure(self, one: Bundle, verdict: Verdict) -> tuple[ErrorCode, str]:
        if verdict == "expired":
            return "expired", f"no worker started it within {one.options.expires_in_ms} ms"
        if verdict == "spent":
            attempts = self._settings.max_attempts
            return "worker_lost", f"its worker died or stalled in each of {attempts} attempt(s)"
        # Settling only drops such an entry: the record is another's.
        return "invalid_input", "its id was taken by an earlier request"
