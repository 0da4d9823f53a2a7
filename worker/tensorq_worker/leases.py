"""The entries that a worker really holds, and their way out: start, settle or hand-back."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from tensorq_broker.backoff import persist
from tensorq_broker.consumer import HANDED_BACK_MS, Consumer, Outcome, Verdict
from tensorq_broker.entries import Entry
from tensorq_broker.keys import PRIORITIES, Priority

from . import log
from .meter import Meter
from .settings import Settings

T = TypeVar("T")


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
        self._tokens = (f"{consumer.name}/{serial}" for serial in itertools.count())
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

    def start(self, entries: Sequence[Entry], version: int) -> list[bool]:
        """Returns which may run. The others are settled or released here."""
        verdicts: dict[int, Verdict] = {}
        for of_priority in _by_priority(entries, lambda entry: entry):
            with self._lock:
                token = next(self._tokens)
            attempts = self._settings.max_attempts
            now, replies = self._persist(
                partial(self._consumer.start, of_priority, token, version, attempts)
            )
            pairs = list(zip(of_priority, replies, strict=True))
            self._meter.started(now, [e.arrival_ms for e, verdict in pairs if verdict == "started"])
            verdicts |= {id(entry): verdict for entry, verdict in pairs if verdict != "started"}
        if not verdicts:
            return [True] * len(entries)
        refused = [(entry, verdicts[id(entry)]) for entry in entries if id(entry) in verdicts]
        self.release(entry for entry, verdict in refused if verdict == "not_owned")
        self.settle([self._failure(e, verdict) for e, verdict in refused if verdict != "not_owned"])
        return [id(entry) not in verdicts for entry in entries]

    def settle(self, outcomes: Sequence[Outcome], version: int = 0, batch_rows: int = 0) -> None:
        for of_priority in _by_priority(outcomes, lambda outcome: outcome.entry):
            counters = self._meter.take_unreported()
            unsettled = self._persist(
                partial(self._consumer.settle, of_priority, version, batch_rows, counters)
            )
            self.release([outcome.entry for outcome in of_priority])
            kinds = [outcome.kind for outcome in of_priority]
            tally = Counter[str](kinds) - Counter(kinds[place] for place in unsettled)
            tally["done"] = tally.pop("outputs", 0) + tally.pop("outputs_json", 0)
            self._meter.settled(tally)
            if len(kinds) > tally["done"]:
                self._log_failures(of_priority, set(unsettled))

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

    def _log_failures(self, outcomes: Sequence[Outcome], unsettled: set[int]) -> None:
        model = self._consumer.keys.name
        for place, (entry, kind, message) in enumerate(outcomes):
            if place not in unsettled and kind in ("model_error", "worker_lost"):
                log.warning(kind, model=model, id=entry.request_id, message=message)
        if unsettled:
            log.info("not_ours_to_settle", model=model, requests=len(unsettled))


def _by_priority(items: Sequence[T], entry_of: Callable[[T], Entry]) -> list[Sequence[T]]:
    """A batch has its normal requests first, so the ends tell whether it has both kinds."""
    if not items:
        return []
    if entry_of(items[0]).priority == entry_of(items[-1]).priority:
        return [items]
    return [[item for item in items if entry_of(item).priority == each] for each in PRIORITIES]
