"""Which rows go into the next step, and when. It has no threads, clock or tensors."""

import math
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorq_broker.queue.keys import PRIORITIES, Priority

from ..admission.requests import Checked

AUTO_TIMEOUT = 0.002
_AUTO_MEMORY = 0.05  # Seconds for which the last batch's size predicts the next one's.
_HOLD_BATCHES = 4  # Batches' worth of rows that may wait, while no group has a full one.
_HOLD_LONG = 3  # Long requests that a worker may hold; with fewer, it goes on claiming.


@dataclass(frozen=True)
class BatchPolicy:
    max_rows: int
    timeout: float | None  # None is auto.
    max_bytes: int
    concurrency: int = 1

    def is_long(self, request: Checked) -> bool:
        """Whether it is cut into pieces, one for each step."""
        return request.is_mergeable and request.form.rows > self.max_rows

    def step_rows(self, request: Checked) -> int:
        """Fewer than `max_rows` if outputs are large. Half of `max_bytes` is for the running
        step's outputs, and half for those of the step before, which are being settled."""
        fitting = int(self.max_bytes / 2 / max(request.output_row_bytes, 1))
        return max(1, min(self.max_rows, fitting))

    def next_piece(self, request: Checked) -> tuple[int, int]:
        """Move a long request on by one piece, and return that piece's rows."""
        start = request.next_row
        request.next_row = min(start + self.step_rows(request), request.rows)
        return start, request.next_row


class Batch(NamedTuple):
    requests: list[Checked]
    rows: int
    piece: tuple[int, int] | None = None  # Of a long request: which of its rows to run.

    @property
    def is_continued(self) -> bool:
        return self.piece is not None and self.piece[1] < self.requests[0].rows


@dataclass
class _Group:
    requests: deque[Checked] = field(default_factory=deque)
    load: int = 0  # Waiting rows; a request that runs alone counts as a full batch.


class Scheduler:
    """Times are seconds on Redis's clock."""

    def __init__(self, policy: BatchPolicy) -> None:
        self.is_flushing = False
        # Set while more is known to wait in Redis: a backlog must not be served in half batches.
        self.more_is_coming: dict[Priority, bool] = dict.fromkeys(PRIORITIES, False)
        self._policy = policy
        self._groups: dict[Priority, dict[Hashable, _Group]] = {"normal": {}, "low": {}}
        self._long: dict[Priority, list[Checked]] = {"normal": [], "low": []}
        self._last_was_piece = self._last_was_oldest = False
        self._bytes: dict[Priority, int] = dict.fromkeys(PRIORITIES, 0)
        self._last_rows, self._last_active = 0, -math.inf

    def __bool__(self) -> bool:
        return any(self._groups.values()) or any(self._long.values())

    def add(self, requests: Iterable[Checked], priority: Priority) -> None:
        groups, policy = self._groups[priority], self._policy
        for request in requests:
            self._bytes[priority] += request.size
            if policy.is_long(request):
                self._long[priority].append(request)
                continue
            group = groups.get(request.group) or groups.setdefault(request.group, _Group())
            group.load += load_of(request, policy.max_rows)
            if request.attempt.number:  # A suspect has waited a lease already.
                group.requests.appendleft(request)
            else:
                group.requests.append(request)

    def has_long_request(self, priority: Priority) -> bool:
        return bool(self._long[priority])

    def room_to_reclaim(self, priority: Priority) -> int:
        """Bytes. Reclaimed requests may go past `room`, but only one group of suspects may wait."""
        policy, groups = self._policy, self._groups[priority].values()
        is_full = sum(group.load for group in groups) >= 2 * policy.max_rows * policy.concurrency
        if len(self._long[priority]) >= _HOLD_LONG or (is_full and not self.room(priority)[0]):
            return 0
        if any(group.requests[0].attempt.number for group in groups):
            return 0
        return max(0, policy.max_bytes - self._bytes[priority])

    def room(self, priority: Priority) -> tuple[int, int]:
        """How many more rows and bytes to claim. Low-priority work never takes normal's room."""
        policy = self._policy
        wanted = policy.max_rows * policy.concurrency
        size = policy.max_bytes - self._bytes[priority]
        if size <= 0 or len(self._long[priority]) >= _HOLD_LONG:
            return 0, 0
        if not self._groups[priority]:
            return wanted, size
        loads = [group.load for group in self._groups[priority].values()]
        fullest = max(loads)
        if fullest >= policy.max_rows:
            rows = wanted - sum(loads)
        else:
            rows = min(wanted - fullest, _HOLD_BATCHES * wanted - sum(loads))
        return (rows, size) if rows > 0 else (0, 0)

    def take(self, now: float, ahead: bool = False) -> Batch | None:
        """The batch that is due. `ahead` asks while a step runs, and gets only a full, new one."""
        for priority in PRIORITIES:
            groups = self._groups[priority]
            due = [key for key, at in self._due_times(priority) if at <= now]
            # Pieces and other batches take turns, so that neither waits for the other to end.
            if self._long[priority] and not (due and self._last_was_piece):
                return self._next_piece(priority, ahead)
            if due:
                key = min(due, key=lambda key: groups[key].requests[0].arrival)
                if ahead and groups[key].load < self._policy.max_rows:
                    return None
                batch = self._fill(priority, key)
                self._last_rows, self._last_active, self._last_was_piece = batch.rows, now, False
                return batch
            if self._awaits_more("normal") or (ahead and groups):
                break
        return None

    def next_due(self) -> float:
        """When `take` may next give a batch, if nothing is added."""
        priorities = PRIORITIES[:1] if self._awaits_more("normal") else PRIORITIES
        if any(self._long[priority] for priority in priorities):
            return -math.inf
        times = (at for priority in priorities for _, at in self._due_times(priority))
        return min(times, default=math.inf)

    def note_step_ended(self, now: float) -> None:
        self._last_active = now

    def withdraw(self, keep_begun: bool) -> list[Checked]:
        """Remove what waits. With `keep_begun`, long requests of which a piece has run stay."""
        withdrawn = []
        for priority in PRIORITIES:
            held = [each for group in self._groups[priority].values() for each in group.requests]
            held += self._long[priority]
            self._groups[priority], self._long[priority], self._bytes[priority] = {}, [], 0
            self.add((each for each in held if keep_begun and each.next_row), priority)
            withdrawn += [each for each in held if not (keep_begun and each.next_row)]
        return withdrawn

    def _awaits_more(self, priority: Priority) -> bool:
        return self.more_is_coming[priority] and not self.is_flushing

    def _due_times(self, priority: Priority) -> list[tuple[Hashable, float]]:
        groups = self._groups[priority]
        if groups and (self.is_flushing or not self.room(priority)[0]):
            return [(key, -math.inf) for key in groups]  # Nothing more can join them.
        return [(key, self._due_at(priority, key)) for key in groups]

    def _due_at(self, priority: Priority, key: Hashable) -> float:
        policy, group = self._policy, self._groups[priority][key]
        # Suspects wait for nothing: more may not be claimed until they have made room.
        if group.load >= policy.max_rows or group.requests[0].attempt.number:
            return -math.inf
        if self._awaits_more(priority):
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

    def _next_piece(self, priority: Priority, ahead: bool) -> Batch | None:
        """The oldest long request takes turns with the one that is nearest to its end."""
        waiting = self._long[priority]
        request = waiting[0]
        if self._last_was_oldest:
            request = min(waiting, key=lambda each: each.rows - each.next_row)
        if ahead and request.next_row:
            return None
        self._last_was_piece, self._last_was_oldest = True, not self._last_was_oldest
        start, stop = self._policy.next_piece(request)
        if stop == request.rows:
            waiting.remove(request)
            self._bytes[priority] -= request.size
        return Batch([request], stop - start, (start, stop))

    def _fill(self, priority: Priority, key: Hashable) -> Batch:
        head = self._groups[priority][key].requests[0]
        if key is None:
            return Batch(self._pop(priority, key, self._policy.max_rows), head.rows)
        limit = max(self._policy.step_rows(head), head.form.rows)
        requests = self._pop(priority, key, limit)
        rows = sum(request.rows for request in requests)
        if priority == "normal" and key in self._groups["low"]:
            spare = self._pop("low", key, limit - rows)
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
            requests.append(head.slice(0, count))
            group.requests[0] = head.slice(count, len(head.bundle))
            group.load -= requests[-1].rows
        self._bytes[priority] -= sum(request.size for request in requests)
        if not group.requests:
            del self._groups[priority][key]
        return requests


def load_of(request: Checked, max_rows: int) -> int:
    return request.rows if request.is_mergeable else max_rows
