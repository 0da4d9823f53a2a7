"""How long to pause between tries while Redis is away."""

import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ..errors import Unavailable

T = TypeVar("T")

# Its own generator: users seed the global one, and processes seeded alike would retry in step.
_random = random.SystemRandom()


def pauses() -> Iterator[float]:
    """Seconds that double from 10 ms to half a second, jittered so that processes spread out."""
    ceiling = 0.01
    while True:
        yield _random.uniform(ceiling / 2, ceiling)
        ceiling = min(2 * ceiling, 0.5)


def persist(call: Callable[[], T], give_up: Callable[[], bool]) -> T:
    """Repeat `call` until Redis answers it, or raise its last error once `give_up()` holds."""
    waits = pauses()
    while True:
        try:
            return call()
        except Unavailable:
            if give_up():
                raise
            time.sleep(next(waits))
