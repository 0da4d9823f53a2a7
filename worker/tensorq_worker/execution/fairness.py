"""Sharing the devices between a worker's models.

Steps of different models run side by side, so a long step holds nobody up. But a flooded model
would crowd a quiet one out of the devices. So it begins no step while the quiet one's runs.
"""

import math
import threading
import time

_MEMORY_SECONDS = 1.0  # A model's use of the devices is its busy share over about this long.
_FLOODED = 0.25
_LOOK_AGAIN_SECONDS = 0.02  # A model whose step is long soon stops being quiet.


class Devices:
    def __init__(self) -> None:
        self.changed = threading.Condition(threading.Lock())
        self.in_use_by: set[Turn] = set()


class Turn:
    """One model's. Each of its steps runs inside `with turn`."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._steps = 0
        self._use, self._use_at = 0.0, time.monotonic()

    def __enter__(self) -> None:
        with self._devices.changed:
            while self._must_wait(time.monotonic()):
                self._devices.changed.wait(_LOOK_AGAIN_SECONDS)
            self._steps += 1
            self._devices.in_use_by.add(self)

    def __exit__(self, *_: object) -> None:
        with self._devices.changed:
            self._use_by(time.monotonic())
            self._steps -= 1
            if not self._steps:
                self._devices.in_use_by.remove(self)
                self._devices.changed.notify_all()

    def _must_wait(self, now: float) -> bool:
        use = self._use_by(now)
        return use > _FLOODED and any(t._use_by(now) < use / 2 for t in self._devices.in_use_by)

    def _use_by(self, now: float) -> float:
        kept = math.exp((self._use_at - now) / _MEMORY_SECONDS)
        self._use, self._use_at = self._use * kept + (1 - kept) * bool(self._steps), now
        return self._use
