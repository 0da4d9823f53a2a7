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
    jobs: list[Checked]
    rows: int
    span: tuple[int, int] | None = None  # The rows to run, if its one job takes several steps.

    @property
    def is_continued(self) -> bool:
        return self.span is not None and self.span[1] < self.jobs[0].rows


@dataclass
class _Group:
    jobs: deque[Checked] = field(default_factory=deque)
    load: int = 0  # Waiting rows; a job that runs alone counts as a full batch.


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

    def add(self, jobs: Iterable[Checked], priority: Priority) -> None:
        groups, max_rows = self._groups[priority], self._policy.max_rows
        for job in jobs:
            group = groups.get(job.group) or groups.setdefault(job.group, _Group())
            group.jobs.append(job)
            group.load += load_of(job, max_rows)
            self._bytes[priority] += job.size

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
                key = min(due, key=lambda key: groups[key].jobs[0].arrival)
                group = groups[key]
                if ahead and (group.load < self._policy.max_rows or group.jobs[0].next_row):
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
        """Remove the jobs of which no row has gone into a batch."""
        withdrawn = []
        for priority in PRIORITIES:
            jobs = [job for group in self._groups[priority].values() for job in group.jobs]
            self._groups[priority], self._bytes[priority] = {}, 0
            self.add((job for job in jobs if job.next_row), priority)
            withdrawn += [job for job in jobs if not job.next_row]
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
        arrival = group.jobs[0].arrival
        if policy.timeout is not None:
            return arrival + policy.timeout if policy.timeout else -math.inf
        # The callers of the last batch tend to come back together.
        expects_more = load < self._last_rows and arrival < self._last_active + _AUTO_MEMORY
        return arrival + AUTO_TIMEOUT if expects_more else -math.inf

    def _pack(self, priority: Priority, key: Hashable) -> Batch:
        max_rows = self._policy.max_rows
        group = self._groups[priority][key]
        head = group.jobs[0]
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
        jobs = self._pop(priority, key, max_rows)
        rows = sum(job.rows for job in jobs)
        low = self._groups["low"].get(key)
        if priority == "normal" and low and not low.jobs[0].next_row:
            spare = self._pop("low", key, max_rows - rows)
            jobs, rows = jobs + spare, rows + sum(job.rows for job in spare)
        return Batch(jobs, rows)

    def _pop(self, priority: Priority, key: Hashable, room: int) -> list[Checked]:
        """Requests from the head of a group, for as long as they fit."""
        group, max_rows, jobs = self._groups[priority][key], self._policy.max_rows, []
        while group.jobs and (load := load_of(group.jobs[0], max_rows)) <= room:
            jobs.append(group.jobs.popleft())
            group.load -= load
            room -= load
        if group.jobs and len((head := group.jobs[0]).bundle) > 1 and head.form.rows <= room:
            count = room // head.form.rows
            jobs.append(head.part(0, count))
            group.jobs[0] = head.part(count, len(head.bundle))
            group.load -= jobs[-1].rows
        self._bytes[priority] -= sum(job.size for job in jobs)
        if not group.jobs:
            del self._groups[priority][key]
        return jobs


def load_of(job: Checked, max_rows: int) -> int:
    return max_rows if job.group is None else job.rows - job.next_row
