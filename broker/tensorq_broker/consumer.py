"""A worker's side of one model's queue. Every call is safe to repeat after a lost reply."""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Literal, NamedTuple

from . import scripts, signatures
from .entries import Entry, parse_entry
from .errors import MemoryFull, MissingGroup, Refused
from .keys import FORMAT, GROUP, PRIORITIES, Keys, Priority
from .link import Argument, Link
from .producer import Producer
from .records import ErrorCode
from .status import Heartbeat

Verdict = Literal["started", "not_owned", "taken", "expired", "spent"]

# The idle time of entries that were handed back: longer than any lease.
HANDED_BACK_MS = 30 * 86_400_000
# An entry that has outlived this many workers may be what kills them, though it never started.
_SUSPECT_DELIVERIES = 2


class Outcome(NamedTuple):
    entry: Entry
    kind: Literal["outputs", "outputs_json"] | ErrorCode
    value: bytes | str  # The outputs, or the error's message.


class Reclaimed(NamedTuple):
    unstarted: list[Entry]
    suspects: list[Entry]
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

    def leave(self) -> None:
        self._link.call(self.keys.workers, "HDEL", self.keys.workers, self.name)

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
        return [parse_entry(raw, fields, priority) for raw, fields in reply[0][1]] if reply else []

    def reclaim(
        self, priority: Priority, min_idle_ms: int, count: int, max_bytes: int, not_after: float
    ) -> Reclaimed:
        keys = [self.keys.streams[priority], self.keys.stats]
        arguments = (self.name, min_idle_ms, count, max_bytes, self.redis_ms(not_after))
        mean_bytes, *taken = self._run(scripts.RECLAIM, keys, arguments)
        reclaimed = Reclaimed([], [], mean_bytes)
        if taken:
            entries = [parse_entry(raw, fields, priority) for raw, fields, _ in taken]
            records = Producer(self._link, self.keys).look([e.request_id for e in entries])
            for entry, record, (*_, deliveries) in zip(entries, records, taken, strict=True):
                was_started = record is not None and record.state == "running"
                is_suspect = was_started or deliveries >= _SUSPECT_DELIVERIES
                (reclaimed.suspects if is_suspect else reclaimed.unstarted).append(entry)
        return reclaimed

    def renew(self, priority: Priority, entry_ids: Collection[str]) -> None:
        self._run(scripts.RENEW, [self.keys.streams[priority]], [self.name, *entry_ids])

    def hand_back(self, keep: Mapping[Priority, Collection[str]]) -> int:
        """Give up every entry that this worker owns, but those in `keep`."""
        return sum(
            self._run(
                scripts.HAND_BACK,
                [self.keys.streams[priority]],
                [self.name, HANDED_BACK_MS, *keep.get(priority, ())],
            )
            for priority in PRIORITIES
        )

    def start(
        self, entries: Sequence[Entry], token: str, version: int, max_attempts: int
    ) -> tuple[int, list[Verdict]]:
        """Returns Redis's time and the verdicts. `token` must be new, except in a repeat."""
        arguments = [*self._scope(entries), token, version, max_attempts]
        for entry in entries:
            expires_in = entry.options.expires_in_ms
            arguments += (
                entry.entry_id,
                "" if expires_in is None else entry.arrival_ms + expires_in,
            )
        keys = [self.keys.streams[entries[0].priority], *self._records(entries)]
        now, *verdicts = self._run(scripts.START, keys, arguments)
        return now, [verdict.decode() for verdict in verdicts]

    def settle(
        self, outcomes: Sequence[Outcome], version: int, batch_rows: int, counters: dict[str, int]
    ) -> list[int]:
        """Returns the places of the outcomes that were not this worker's to write."""
        entries = [outcome.entry for outcome in outcomes]
        arguments = [*self._scope(entries), version, batch_rows, self.keys.record_prefix]
        arguments.append(json.dumps(counters))
        inboxes: dict[str | None, str] = {None: "0"}
        default_ttl = str(self._result_ttl_ms)
        for entry, kind, value in outcomes:
            reply, ttl = entry.options.reply, entry.options.result_ttl_ms
            if reply not in inboxes:
                inboxes[reply] = str(len(inboxes))
            arguments += (entry.entry_id, inboxes[reply], ttl or default_ttl, kind, value)
        keys = [self.keys.streams[entries[0].priority], self.keys.stats, self.keys.dead]
        keys += self._records(entries)
        keys += [self.keys.inbox(name) for name in inboxes if name is not None]
        unsettled: list[int] = self._run(scripts.SETTLE, keys, arguments)
        return unsettled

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
