"""Which trials to run, and which of their measures to choose."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack
import tomlkit

from ..model import LoadError

DEFAULT_ENGINE: dict[str, Any] = {"onednn": "auto", "xla": False, "threads": 0}
_ENGINES: Sequence[dict[str, Any]] = ({}, {"onednn": "on"}, {"onednn": "off"}, {"xla": True})
# A choice this close to the fastest counts as equal, so that noise does not pick an odd one.
_CLOSE_ENOUGH = 0.93


@dataclass(frozen=True)
class Measure:
    engine: Mapping[str, Any]
    rows: int
    concurrency: int
    step: float  # Seconds.
    rate: float  # Rows a second.
    agrees: bool  # With the default engine's answers.


@dataclass
class Search:
    path: str
    given: Mapping[str, Any]
    signature: str | None
    inputs: bytes | None
    max_latency: float
    measures: list[Measure] = field(default_factory=list)
    failures: list[tuple[Mapping[str, Any], str]] = field(default_factory=list)
    merges: bool = True
    _reference: bytes | None = None

    @property
    def trials(self) -> int:
        return len(_ENGINES) + len(_thread_counts())

    def run(self) -> Iterator[Mapping[str, Any]]:
        """Gives each engine before its trial: first the kernels, then the best one's threads."""
        for change in _ENGINES:
            yield (engine := DEFAULT_ENGINE | change)
            self._try(engine)
        best = choose(self.measures, self.max_latency)
        for threads in _thread_counts():
            yield (engine := {**(best.engine if best else DEFAULT_ENGINE), "threads": threads})
            self._try(engine)

    def _try(self, engine: Mapping[str, Any]) -> None:
        order = {
            "path": self.path,
            "settings": {**self.given, **engine, "batch_sizes": ()},
            "signature": self.signature,
            "inputs": self.inputs,
            "max_latency": self.max_latency,
            "reference": self._reference,
        }
        command = [sys.executable, "-m", f"{__package__}.trial"]
        done = subprocess.run(command, input=msgpack.packb(order), capture_output=True)
        crash: dict[str, Any] = {"error": f"the trial ended with exit code {done.returncode}"}
        report = msgpack.unpackb(done.stdout) if done.returncode == 0 else crash
        if "error" not in report:
            self.measures += [Measure(engine, **fields) for fields in report["measures"]]
            if self._reference is None:
                self._reference, self.merges = report["reference"], report["merges"]
        elif self._reference is None:
            raise LoadError(report["error"])
        else:
            self.failures.append((engine, report["error"]))


def choose(measures: Sequence[Measure], max_latency: float) -> Measure | None:
    """The plainest of the fastest. It must be right, and in time, at every size it would run."""

    def is_fit(measure: Measure) -> bool:
        same = [each for each in measures if each.engine == measure.engine]
        smaller = [
            e for e in same if e.concurrency == measure.concurrency and e.rows <= measure.rows
        ]
        return all(each.agrees for each in same) and all(e.step <= max_latency for e in smaller)

    fit = list(filter(is_fit, measures))
    fastest = max((measure.rate for measure in fit), default=0)
    close = [measure for measure in fit if measure.rate >= _CLOSE_ENOUGH * fastest]
    return min(
        close, key=lambda m: (m.engine != DEFAULT_ENGINE, m.concurrency, -m.rate), default=None
    )


def settings_of(best: Measure, merges: bool) -> dict[str, Any]:
    size = {"max_batch_size": best.rows} if merges else {}
    return {**size, "concurrency": best.concurrency, **best.engine}


def updated_config(text: str, settings: Mapping[str, Any]) -> str:
    """Other keys and comments stay as they are."""
    document = tomlkit.parse(text)
    document.update(settings)
    return tomlkit.dumps(document)


def _thread_counts() -> list[int]:
    cores = os.cpu_count() or 1
    return sorted({1, cores // 2} - {0, cores})
