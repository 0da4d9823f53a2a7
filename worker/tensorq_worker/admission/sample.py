"""Some of the requests that a version has answered lately, to check its successor with."""

import math
import threading
from collections import deque

from tensorq_broker.queue.bundles import Bundle

_MAX_REQUESTS, _MAX_BYTES = 256, 4 * 2**20
_SECONDS_A_REQUEST = 0.01  # Under heavy load, only some steps are sampled.
_BURST_SECONDS = _MAX_REQUESTS * _SECONDS_A_REQUEST


class Sample:
    def __init__(self, is_wanted: bool) -> None:
        self.next_at = 0.0 if is_wanted else math.inf  # Until then, it takes nothing.
        self._lock = threading.Lock()
        self._requests: deque[Bundle] = deque()
        self._size = 0

    def add(self, bundles: list[Bundle], now: float) -> None:
        singles = [one for bundle in bundles for one in bundle.each()][:_MAX_REQUESTS]
        with self._lock:
            self.next_at = max(self.next_at, now - _BURST_SECONDS)
            self.next_at += _SECONDS_A_REQUEST * len(singles)
            for one in singles:
                if len(one.inputs[0]) <= _MAX_BYTES:
                    self._requests.append(one)
                    self._size += len(one.inputs[0])
            while len(self._requests) > _MAX_REQUESTS or self._size > _MAX_BYTES:
                self._size -= len(self._requests.popleft().inputs[0])

    def newest_first(self) -> list[Bundle]:
        with self._lock:
            return list(reversed(self._requests))
