"""One trial, in a process of its own, since TensorFlow reads its switches once.

Reads a msgpack order on stdin. Writes msgpack: its measures, or why the trial could not run.
"""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import msgpack

from tensorq_broker import codec
from tensorq_broker.errors import Malformed
from tensorq_broker.tensors import Tensors

from .. import runtime
from ..endpoint import Endpoint
from ..isolation import merge, run_once
from ..model import LoadError, OutOfMemory, StepError
from ..probe import ACROSS_SIZES, differing
from ..rows import count_rows, cut, fill_to
from ..versions import load_once
from ..warm_up import accepted_sample

_MAX_ROWS, _SECONDS = 512, 0.4


def run_trial(order: dict[str, Any]) -> dict[str, Any]:
    version = load_once(order["path"], order["settings"] | {"max_batch_size": 1}, runtime.prepare)
    if version.model.writes_state:
        raise LoadError("the model writes state, so it is never run for a measurement")
    endpoint = version.endpoint(order["signature"])
    sample = _sample(endpoint, order["inputs"])
    merges = endpoint.merging.verdict.merges
    outputs = endpoint.replicas.run_whole(endpoint.name, sample)
    reference = codec.decode(order["reference"]) if order["reference"] else outputs
    measures: list[dict[str, Any]] = []
    for rows in _sizes(version.settings.xla) if merges else [1]:
        inputs, expected = (_resized(t, rows) if merges else t for t in (sample, reference))

        def step(inputs: Tensors = inputs, rows: int = rows) -> Tensors:
            return run_once(endpoint, inputs, rows, merges)

        try:
            agrees = differing(expected, step(), ACROSS_SIZES) is None
            timed = [(each, *_time(step, each)) for each in (1, 2)]
        except OutOfMemory:
            break
        measures += [
            {
                "rows": rows,
                "concurrency": each,
                "step": seconds,
                "rate": rate * rows,
                "agrees": agrees,
            }
            for each, seconds, rate in timed
        ]
        if timed[0][1] > order["max_latency"] and rows > 2:  # The smallest may be a cliff.
            break
    return {"measures": measures, "reference": codec.encode(outputs), "merges": merges}


def _sample(endpoint: Endpoint, given: bytes | None) -> Tensors:
    if given is None:
        sample = endpoint.known_good or accepted_sample(endpoint)
        if sample is None:
            raise LoadError(f"it raises on made-up input ({endpoint.refusal}); pass --inputs FILE")
        return sample
    inputs, form = endpoint.fitter.fit(codec.decode(given))
    sample = merge(endpoint, [inputs])
    if form.shapes is not None:
        endpoint.merging.observe(sample)
    return sample


def _sizes(xla: bool) -> Iterator[int]:
    """With XLA, the sizes that a worker would fill its steps up to."""
    rows = 1
    while rows <= _MAX_ROWS:
        yield rows
        rows *= 4 if xla else 2


def _resized(tensors: Tensors, rows: int) -> Tensors:
    return fill_to(cut(tensors, 0, min(rows, count_rows(tensors))), rows)


def _time(step: Callable[[], object], concurrency: int) -> tuple[float, float]:
    """A step's median seconds, and steps a second."""

    def repeat(_: int) -> list[float]:
        times: list[float] = []
        while len(times) < 3 or sum(times) < _SECONDS:
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)
        return times

    with ThreadPoolExecutor(concurrency) as threads:
        timings = list(threads.map(repeat, range(concurrency)))
    return median(timings[0]), sum(len(times) / sum(times) for times in timings)


if __name__ == "__main__":
    try:
        report = run_trial(msgpack.unpackb(sys.stdin.buffer.read()))
    except (LoadError, Malformed, StepError) as error:
        report = {"error": str(error)}
    sys.stdout.buffer.write(msgpack.packb(report))
