"""A few of the requests that a version has answered lately, to check its successor with."""

import threading
from collections import deque

from tensorq_broker.queue.bundles import Bundle

_MAX_REQUESTS, _MAX_BYTES = 64, 4 * 2**20
_SECONDS_APART = 0.25  # Once the sample is full.


class Sample:
    def __init__(self) -> None:
        self.next_at = 0.0  # Until then, it takes no request.
        self._lock = threading.Lock()
        self._requests: deque[Bundle] = deque()
        self._size = 0

    def add(self, one: Bundle, now: float) -> None:
        if len(one.inputs[0]) > _MAX_BYTES:
            return
        with self._lock:
            self._requests.append(one)
            self._size += len(one.inputs[0])
            while len(self._requests) > _MAX_REQUESTS or self._size > _MAX_BYTES:
                self._size -= len(self._requests.popleft().inputs[0])
                self.next_at = now + _SECONDS_APART

    def requests(self) -> list[Bundle]:
        with self._lock:
            return list(self._requests)
