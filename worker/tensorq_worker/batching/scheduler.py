"""Which rows go into the next step, and when. No threads, no clock, and no look at tensors."""

import math
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorq_broker.queue.keys import PRIORITIES, Priority

from ..admission.requests import Checked

AUTO_TIMEOUT = 0.002
_AUTO_MEMORY = 0.05  # How long the last batch says something about the traffic.
_HOLD_BATCHES = 4  # Batches' worth of rows that may wait, while no group has a full one.


@dataclass(frozen=True)
class BatchPolicy:
    max_rows: int
    timeout: float | None  # None is auto.
    max_bytes: int
    concurrency: int = 1


class Batch(NamedTuple):
    requests: list[Checked]
    rows: int
    span: tuple[int, int] | None = None  # The rows to run, if its one request takes several steps.

    @property
    def is_continued(self) -> bool:
        return self.span is not None and self.span[1] < self.requests[0].rows


@dataclass
class _Group:
    requests: deque[Checked] = field(default_factory=deque)
    load: int = 0  # Waiting rows; a request that runs alone counts as a full batch.


class Scheduler:
    """Times are seconds on Redis's clock."""

    def __init__(self, policy: BatchPolicy) -> None:
        self.is_flushing = False
        # Set while more is known to wait in Redis: a backlog must not be served in half batches.
        self.is_fetching: dict[Priority, bool] = dict.fromkeys(PRIORITIES, False)
        self._policy = policy
        self._groups: dict[Priority, dict[Hashable, _Group]] = {"normal": {}, "low": {}}
        self._bytes: dict[Priority, int] = dict.fromkeys(PRIORITIES, 0)
        self._last_rows, self._last_active = 0, -math.inf

    def __bool__(self) -> bool:
        return any(self._groups.values())

    def add(self, requests: Iterable[Checked], priority: Priority) -> None:
        groups, max_rows = self._groups[priority], self._policy.max_rows
        for request in requests:
            group = groups.get(request.group) or groups.setdefault(request.group, _Group())
            group.requests.append(request)
            group.load += load_of(request, max_rows)
            self._bytes[priority] += request.size

    def room(self, priority: Priority) -> tuple[int, int]:
        """How many more rows and bytes to claim. Low-priority work never takes normal's room."""
        policy = self._policy
        wanted = policy.max_rows * policy.concurrency
        if not self._groups[priority]:
            return wanted, policy.max_bytes
        loads = [group.load for group in self._groups[priority].values()]
        fullest = max(loads)
        if fullest >= policy.max_rows:
            rows = wanted - sum(loads)
        else:
            rows = min(wanted - fullest, _HOLD_BATCHES * wanted - sum(loads))
        size = policy.max_bytes - self._bytes[priority]
        return (rows, size) if rows > 0 and size > 0 else (0, 0)

    def take(self, now: float, ahead: bool = False) -> Batch | None:
        """The batch that is due. `ahead` of a free replica, only a full one that needs a start."""
        for priority in PRIORITIES:
            groups = self._groups[priority]
            due = [key for key, at in self._due_times(priority) if at <= now]
            if due:
                key = min(due, key=lambda key: groups[key].requests[0].arrival)
                group = groups[key]
                if ahead and (group.load < self._policy.max_rows or group.requests[0].next_row):
                    return None
                batch = self._pack(priority, key)
                self._last_rows, self._last_active = batch.rows, now
                return batch
            if self._awaits_fetch("normal") or (ahead and groups):
                break
        return None

    def next_due(self) -> float:
        """When `take` may next give a batch, if nothing is added."""
        priorities = PRIORITIES[:1] if self._awaits_fetch("normal") else PRIORITIES
        times = (at for priority in priorities for _, at in self._due_times(priority))
        return min(times, default=math.inf)

    def note_step_ended(self, now: float) -> None:
        self._last_active = now

    def withdraw_unbegun(self) -> list[Checked]:
        """Remove the requests of which no row has gone into a batch."""
        withdrawn = []
        for priority in PRIORITIES:
            requests = [
                request for group in self._groups[priority].values() for request in group.requests
            ]
            self._groups[priority], self._bytes[priority] = {}, 0
            self.add((request for request in requests if request.next_row), priority)
            withdrawn += [request for request in requests if not request.next_row]
        return withdrawn

    def _awaits_fetch(self, priority: Priority) -> bool:
        return self.is_fetching[priority] and not self.is_flushing

    def _due_times(self, priority: Priority) -> list[tuple[Hashable, float]]:
        groups = self._groups[priority]
        if groups and (self.is_flushing or not self.room(priority)[0]):
            return [(key, -math.inf) for key in groups]  # Nothing more can join them.
        return [(key, self._due_at(priority, key)) for key in groups]

    def _due_at(self, priority: Priority, key: Hashable) -> float:
        policy, group = self._policy, self._groups[priority][key]
        if group.load >= policy.max_rows:
            return -math.inf
        if self._awaits_fetch(priority):
            return math.inf
        low = self._groups["low"].get(key) if priority == "normal" else None
        load = group.load + (low.load if low else 0)
        if load >= policy.max_rows:
            return -math.inf
        arrival = group.requests[0].arrival
        if policy.timeout is not None:
            return arrival + policy.timeout if policy.timeout else -math.inf
        # The callers of the last batch tend to come back together.
        expects_more = load < self._last_rows and arrival < self._last_active + _AUTO_MEMORY
        return arrival + AUTO_TIMEOUT if expects_more else -math.inf

    def _pack(self, priority: Priority, key: Hashable) -> Batch:
        max_rows = self._policy.max_rows
        group = self._groups[priority][key]
        head = group.requests[0]
        if key is None:
            return Batch(self._pop(priority, key, max_rows), head.rows)
        if head.form.rows > max_rows:
            span = (head.next_row, min(head.next_row + max_rows, head.rows))
            if span[1] == head.rows:
                self._pop(priority, key, span[1] - span[0])
            else:
                group.load -= max_rows
            head.next_row = span[1]
            return Batch([head], span[1] - span[0], span)
        requests = self._pop(priority, key, max_rows)
        rows = sum(request.rows for request in requests)
        low = self._groups["low"].get(key)
        if priority == "normal" and low and not low.requests[0].next_row:
            spare = self._pop("low", key, max_rows - rows)
            requests, rows = requests + spare, rows + sum(request.rows for request in spare)
        return Batch(requests, rows)

    def _pop(self, priority: Priority, key: Hashable, room: int) -> list[Checked]:
        """Requests from the head of a group, for as long as they fit."""
        group, max_rows, requests = self._groups[priority][key], self._policy.max_rows, []
        while group.requests and (load := load_of(group.requests[0], max_rows)) <= room:
            requests.append(group.requests.popleft())
            group.load -= load
            room -= load
        if (
            group.requests
            and len((head := group.requests[0]).bundle) > 1
            and head.form.rows <= room
        ):
            count = room // head.form.rows
            requests.append(head.part(0, count))
            group.requests[0] = head.part(count, len(head.bundle))
            group.load -= requests[-1].rows
        self._bytes[priority] -= sum(request.size for request in requests)
        if not group.requests:
            del self._groups[priority][key]
        return requests


def load_of(request: Checked, max_rows: int) -> int:
    return max_rows if request.group is None else request.rows - request.next_row
