"""What a model's workers have found out about its versions, kept in the `model` hash.

A version's `files` are its number, a colon, and a digest of its files. So what was found ends when
the files are replaced.
"""

import json
from collections.abc import Collection
from typing import NamedTuple

from ..transport.link import Link
from . import scripts
from .keys import Keys


class Fault(NamedTuple):
    """How a version falls short of the one before it."""

    reason: str
    is_not_finite: bool = False  # Else it would break callers.


class Verdict(NamedTuple):
    fault: Fault | None


class Verdicts:
    """Of the check that a version gets before it takes traffic."""

    def __init__(self, link: Link, keys: Keys) -> None:
        self._link = link
        self._key = keys.model

    def read(self, files: str) -> Verdict | None:
        text = self._link.call(self._key, "HGET", self._key, f"verdict:{files}")
        if text is None:
            return None
        found = json.loads(text)
        return Verdict(Fault(found["reason"], found["is_not_finite"]) if found else None)

    def write(self, files: str, verdict: Verdict, overrule: bool) -> None:
        text = json.dumps(verdict.fault._asdict() if verdict.fault else {})
        command = "HSET" if overrule else "HSETNX"
        self._link.call(self._key, command, self._key, f"verdict:{files}", text)

    def forget_all_but(self, numbers: Collection[int]) -> None:
        kept = {str(number).encode() for number in numbers}
        for field in self._link.call(self._key, "HKEYS", self._key):
            kind, _, files = field.partition(b":")
            if kind in (b"verdict", b"shadow-off") and files.partition(b":")[0] not in kept:
                self._link.call(self._key, "HDEL", self._key, field)


class ShadowTurn:
    """Only one worker at a time loads or runs a shadow. If that worker dies in its turn, the shadow
    is switched off, so it kills no second one."""

    def __init__(self, link: Link, keys: Keys, worker: str) -> None:
        self._link = link
        self._keys = keys
        self._worker = worker

    def take(self, files: str) -> str:
        """Returns "taken", "busy" or "off"."""
        return self._run(files)

    def is_off(self, files: str) -> bool:
        key = self._keys.model
        return bool(self._link.call(key, "HEXISTS", key, f"shadow-off:{files}"))

    def give_back(self) -> None:
        self._run("")

    def _run(self, files: str) -> str:
        keys = [self._keys.streams["normal"], self._keys.workers, self._keys.model]
        return str(self._link.run(scripts.SHADOW_TURN, keys, [self._worker, files]).decode())
