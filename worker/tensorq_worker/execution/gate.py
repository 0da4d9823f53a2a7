"""Lets a request's last attempt have the process to itself, whatever else the worker serves."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """All decoding and all steps run inside `with gate`, or inside `with gate.alone()`."""

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._left = threading.Condition(threading.Lock())
        self._inside = 0

    def __enter__(self) -> None:
        with self._entrance, self._left:
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._left:
            self._inside -= 1
            self._left.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps other threads out, and begins once those that were inside have left."""
        with self._entrance:
            with self._left:
                self._left.wait_for(lambda: not self._inside)
            yield
