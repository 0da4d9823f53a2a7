"""What one model's service has done, for the `stats` hash and the metrics port."""

import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

from .timer import StepTimer

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


class Meter:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.reclaims = 0
        self.timer = StepTimer()
        self.busy_seconds = 0.0  # During which at least one step ran.
        self.batch_rows = Histogram([2**n for n in range(13)])
        self.queue_seconds = Histogram(_SECONDS)
        self.step_seconds = Histogram(_SECONDS)
        self._lock = threading.Lock()
        self._unreported: dict[str, int] = defaultdict(int)
        self._busy_until = 0.0

    def started(self, now_ms: int, arrivals: list[tuple[int, int]]) -> None:
        with self._lock:
            for arrival_ms, count in arrivals:
                waited_ms = max(0, now_ms - arrival_ms)
                self._unreported["started"] += count
                self._unreported["queued_ms"] += waited_ms * count
                self.queue_seconds.observe(waited_ms / 1000, count)

    def stepped(self, rows: int, began: float, ended: float) -> None:
        with self._lock:
            self.batch_rows.observe(rows)
            self.step_seconds.observe(ended - began)
            self.busy_seconds += max(0, ended - max(began, self._busy_until))
            self._busy_until = max(ended, self._busy_until)
            self._unreported["steps"] += 1
            self._unreported["rows"] += rows
            self._unreported["step_us"] += round((ended - began) * 1e6)

    def settled(self, outcome: str, count: int) -> None:
        with self._lock:
            self.outcomes[outcome] += count

    def take_unreported(self) -> dict[str, int]:
        with self._lock:
            unreported, self._unreported = self._unreported, defaultdict(int)
            return unreported
