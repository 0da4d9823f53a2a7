"""A worker's side of one model's queue. Every call is safe to repeat after a lost reply."""

import json
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from typing import Any, Literal, NamedTuple

from . import scripts, signatures
from .doctor import server_facts
from .entries import Entry, Options, parse_entries
from .errors import MemoryFull, MissingGroup, Refused
from .keys import FORMAT, GROUP, PRIORITIES, Keys, Priority
from .link import Argument, Link
from .producer import Producer
from .records import ErrorCode
from .status import Heartbeat

Verdict = Literal["not_owned", "taken", "expired", "spent"]
Kind = Literal["outputs", "outputs_json"] | ErrorCode

# The idle time of entries that were handed back: longer than any lease.
HANDED_BACK_MS = 30 * 86_400_000
# An entry that has outlived this many workers may be what kills them, though it never started.
_SUSPECT_DELIVERIES = 2
# Outputs up to this size ride along with their wake-up, which saves the client a round trip.
_MAX_RIDING_BYTES = 2**16


class Outcome(NamedTuple):
    entry: Entry
    kind: Kind
    value: bytes | str  # The outputs, or the error's message.


class Run(NamedTuple):
    """What the requests of one settle have in common. All zero for those that never started."""

    version: int = 0
    attempt: int = 0
    started_at: int = 0
    batch_rows: int = 0


class Reclaimed(NamedTuple):
    unstarted: list[Entry]
    suspects: dict[Entry, int]  # With the attempts that each has had.
    mean_entry_bytes: int  # Of the head of the stream; 0 if unknown.


class Consumer:
    """`start` and `settle` take entries of one priority."""

    def __init__(self, link: Link, keys: Keys, name: str, result_ttl_ms: int) -> None:
        self.keys = keys
        self.name = name
        self._link = link
        self._result_ttl_ms = result_ttl_ms
        self._signatures = "{}"
        self._is_published = False
        self._clock_offset = time.time() - time.monotonic()  # Until the first heartbeat.

    def now(self) -> float:
        """Seconds on Redis's clock."""
        return time.monotonic() + self._clock_offset

    def redis_ms(self, local: float) -> int:
        """A time of this process's monotonic clock, on Redis's."""
        return round((local + self._clock_offset) * 1000)

    def join(self, served: Mapping[str, signatures.Signature]) -> None:
        self._signatures, self._is_published = signatures.dumps(served), False
        self._rejoin()

    def heartbeat(self, report: Heartbeat) -> None:
        keys = [self.keys.streams["normal"], self.keys.workers, self.keys.model]
        arguments: list[Argument] = [self.name, report.lease_ms, json.dumps(asdict(report))]
        sent = time.monotonic()
        (seconds, micros), is_joined = self._link.run(scripts.HEARTBEAT, keys, arguments)
        # Redis read its clock between our two readings. Move the offset only as far as that shows.
        redis_time = int(seconds) + int(micros) / 1e6
        earliest, latest = redis_time - time.monotonic(), redis_time - sent
        self._clock_offset = min(max(self._clock_offset, earliest), latest)
        if not (is_joined and self._is_published):
            self._rejoin()

    def leave(self) -> int:
        """Hand back whatever is left. Returns how much that was."""
        count = sum(self._hand_back(priority, "leaving") for priority in PRIORITIES)
        self._link.call(self.keys.workers, "HDEL", self.keys.workers, self.name)
        return count

    def server_uptime(self) -> float:
        return float(server_facts(self._link, self.keys.model).get("uptime_in_seconds", "inf"))

    def backlog(self) -> int:
        return sum(self._link.call(key, "XLEN", key) for key in self.keys.streams.values())

    def claim(self, priority: Priority, count: int, block_ms: int | None) -> list[Entry]:
        stream = self.keys.streams[priority]
        block: tuple[Argument, ...] = () if block_ms is None else ("BLOCK", block_ms)
        command = ("XREADGROUP", "GROUP", GROUP, self.name, "COUNT", count, *block)
        try:
            reply = self._link.call_blocking(stream, *command, "STREAMS", stream, ">")
        except MissingGroup:
            self._rejoin()
            return []
        return parse_entries(reply[0][1], priority) if reply else []

    def reclaim(
        self, priority: Priority, min_idle_ms: int, count: int, max_bytes: int, not_after: float
    ) -> Reclaimed:
        keys = [self.keys.streams[priority], self.keys.stats]
        arguments = (self.name, min_idle_ms, count, max_bytes, self.redis_ms(not_after))
        mean_bytes, *taken = self._run(scripts.RECLAIM, keys, arguments)
        reclaimed = Reclaimed([], {}, mean_bytes)
        if taken:
            entries = parse_entries([(raw, fields) for raw, fields, _ in taken], priority)
            records = Producer(self._link, self.keys).look([e.request_id for e in entries])
            for entry, record, (*_, deliveries) in zip(entries, records, taken, strict=True):
                attempts = record.attempts if record and record.entry == entry.entry_id else 0
                if attempts or deliveries >= _SUSPECT_DELIVERIES:
                    reclaimed.suspects[entry] = attempts
                else:
                    reclaimed.unstarted.append(entry)
        return reclaimed

    def renew(self, priority: Priority, entry_ids: Collection[str]) -> None:
        self._run(scripts.RENEW, [self.keys.streams[priority]], [self.name, *entry_ids])

    def hand_back(self, keep: Mapping[Priority, Collection[str]]) -> int:
        """Give up every entry that this worker owns, but those in `keep`."""
        return sum(self._hand_back(each, "staying", *keep.get(each, ())) for each in PRIORITIES)

    def start(
        self, entries: Sequence[Entry], version: int, max_attempts: int, attempt: int
    ) -> tuple[int, dict[int, Verdict]]:
        """Returns Redis's time, and by place the verdicts on those that may not run."""
        expiries = {
            entry.entry_id: entry.arrival_ms + entry.options.expires_in_ms
            for entry in entries
            if entry.options.expires_in_ms is not None
        }
        arguments = [*self._scope(entries), version, max_attempts, attempt, json.dumps(expiries)]
        arguments += [entry.entry_id for entry in entries]
        keys = [self.keys.streams[entries[0].priority], *self._records(entries)]
        now, *refusals = self._run(scripts.START, keys, arguments)
        return now, {place: verdict.decode() for place, verdict in refusals}

    def settle(
        self, outcomes: Sequence[Outcome], run: Run, counters: Mapping[str, int]
    ) -> list[Outcome]:
        """Returns the outcomes that were not this worker's to write."""
        grouped: dict[tuple[Options, Kind], list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            grouped[outcome.entry.options, outcome.kind].append(outcome)
        ordered = list(chain.from_iterable(grouped.values()))
        entries = [outcome.entry for outcome in ordered]
        keys = [self.keys.streams[entries[0].priority], self.keys.stats, self.keys.dead]
        keys += self._records(entries)
        groups = []
        for (options, kind), members in grouped.items():
            if options.reply:
                keys.append(self.keys.inbox(options.reply))
            group = {
                "count": len(members),
                "kind": kind,
                "ttl": str(options.result_ttl_ms or self._result_ttl_ms),
                "inbox": len(keys) if options.reply else 0,
            }
            sizes = [len(outcome.value) for outcome in members]
            if kind == "outputs" and run.attempt == 1 and sum(sizes) <= _MAX_RIDING_BYTES:
                group["ids"] = ",".join([outcome.entry.request_id for outcome in members])
                group["sizes"] = ",".join(map(str, sizes))
            groups.append(group)
        arguments = [*self._scope(entries), run.version, run.batch_rows, run.started_at]
        arguments += (json.dumps(groups), json.dumps(counters))
        arguments += [entry.entry_id for entry in entries]
        arguments += [outcome.value for outcome in ordered]
        return [ordered[place] for place in self._run(scripts.SETTLE, keys, arguments)]

    def _hand_back(self, priority: Priority, *arguments: str) -> int:
        keys = [self.keys.streams[priority]]
        return int(self._run(scripts.HAND_BACK, keys, [self.name, HANDED_BACK_MS, *arguments]))

    def _records(self, entries: Sequence[Entry]) -> list[str]:
        return self.keys.records([entry.request_id for entry in entries])

    def _scope(self, entries: Sequence[Entry]) -> list[Argument]:
        arrivals = [entry.arrival_ms for entry in entries]
        return [self.name, entries[0].priority, min(arrivals), max(arrivals)]

    def _run(self, script: scripts.Script, keys: list[str], arguments: Sequence[Argument]) -> Any:
        try:
            return self._link.run(script, keys, arguments)
        except MissingGroup:
            self._rejoin()
            return self._link.run(script, keys, arguments)

    def _rejoin(self) -> None:
        keys = [*self.keys.streams.values(), self.keys.model]
        stored = self._link.run(scripts.JOIN, keys, [FORMAT, self._signatures, self._result_ttl_ms])
        if int(stored) != FORMAT:
            raise Refused(
                f"{self.keys.model} is in format {int(stored)}, and this release reads format "
                f"{FORMAT}; upgrade tensorq"
            )
        self._is_published = False
        with suppress(MemoryFull):  # Draining matters more; the next heartbeat tries again.
            self._link.call(self.keys.models, "SADD", self.keys.models, self.keys.name)
            self._is_published = True
