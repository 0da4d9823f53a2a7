"""How long the model calls and decodes that are running have taken so far."""

import threading
import time


class StepTimer:
    """`--step-timeout` applies to each `with` block. One thread's blocks must not be nested."""

    def __init__(self) -> None:
        self._since: dict[int, float] = {}

    def __enter__(self) -> None:
        self._since[threading.get_ident()] = time.monotonic()

    def __exit__(self, *_: object) -> None:
        del self._since[threading.get_ident()]

    def oldest(self) -> float | None:
        return min(self._since.copy().values(), default=None)

    def oldest_age(self) -> float:
        since = self.oldest()
        return 0.0 if since is None else time.monotonic() - since
