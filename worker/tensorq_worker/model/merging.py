"""Whether one signature's requests may merge: decided by rule, by a probe, or not yet."""

import threading
from collections.abc import Callable, Hashable
from itertools import chain
from typing import NamedTuple

from tensorq_broker.wire import codec
from tensorq_broker.wire.signatures import Signature
from tensorq_broker.wire.tensors import Tensors

from .probe import PROBE_ROWS, Coupled, probe, shape_obstacle
from .protocol import ModelCall, StepError
from .rows import count_rows, cut, join

_REAL_ROWS = 4  # Different rows from real requests that a probe needs.
# After this many probes have agreed, the rows are trusted even if their outputs were all equal.
_REAL_PROBES = 3
_MAX_SHAPES = 16


class Verdict(NamedTuple):
    """Whether a signature's requests may share a step, and why."""

    merges: bool
    reason: str
    is_final: bool = True

    @property
    def description(self) -> str:
        outcome = "requests merge" if self.merges else "requests run alone"
        return f"{outcome if self.is_final else 'undecided'}: {self.reason}"


def by_rule(signature: Signature, batching: str, writes_state: bool) -> Verdict:
    if writes_state:
        return Verdict(False, "the model writes state")
    if batching == "off":
        return Verdict(False, "--batching is off")
    if obstacle := shape_obstacle(signature):
        return Verdict(False, obstacle)
    if batching == "on":
        return Verdict(True, "--batching is on")
    return Verdict(False, "the first real requests will be probed", is_final=False)


class Merging:
    """Holds the verdict. Until it is final, requests run alone and their rows are collected."""

    def __init__(
        self,
        verdict: Verdict,
        run: ModelCall,
        most_rows: int,
        most_bytes: int,
        on_change: Callable[[Verdict], None],
    ) -> None:
        self.verdict = verdict
        self._run = run
        self._most_rows = most_rows
        self._most_bytes = most_bytes
        self._on_change = on_change
        self._lock = threading.Lock()
        # By shape, the distinct rows so far. They are encoded, so their requests can be freed.
        self._samples: dict[Hashable, dict[bytes, None]] = {}
        self._real_probes = 0

    def probe_made_up(self, sample: Tensors) -> None:
        # Made-up floats cover their domain. Made-up ids and words may all miss a vocabulary.
        all_floats = all(tensor.dtype.kind in "fc" for tensor in sample.values())
        if verdict := self._probe(sample, trust_equal_outputs=all_floats):
            self.verdict = verdict

    def observe(self, inputs: Tensors) -> None:
        """Take rows from a request that has succeeded, and probe once there are enough."""
        shapes = tuple(inputs[name].shape[1:] for name in sorted(inputs))
        with self._lock:
            if self.verdict.is_final:
                return
            distinct = self._samples.setdefault(shapes, {})
            for row in range(min(count_rows(inputs), PROBE_ROWS)):
                encoded = codec.encode(cut(inputs, row, row + 1))
                if len(encoded) + sum(map(len, distinct)) <= self._most_bytes:
                    distinct[encoded] = None
            if len(distinct) < _REAL_ROWS:
                self._forget_rare_shapes()
                return
            self._real_probes += 1
            sample = join(list(map(codec.decode, self._samples.pop(shapes))))
            if verdict := self._probe(sample, self._real_probes >= _REAL_PROBES):
                self.decide(verdict)

    def decide(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self._samples.clear()
        self._on_change(verdict)

    def _forget_rare_shapes(self) -> None:
        samples, most = self._samples, self._most_bytes
        while len(samples) > _MAX_SHAPES or sum(map(len, chain(*samples.values()))) > most:
            del samples[min(samples, key=lambda shapes: len(samples[shapes]))]

    def _probe(self, sample: Tensors, trust_equal_outputs: bool) -> Verdict | None:
        try:
            outputs_differ = probe(self._run, sample, self._most_rows, self._most_bytes)
        except Coupled as finding:
            return Verdict(False, str(finding))
        except StepError:
            return None
        is_shown = outputs_differ or trust_equal_outputs
        return Verdict(True, "merged and separate runs agree") if is_shown else None
