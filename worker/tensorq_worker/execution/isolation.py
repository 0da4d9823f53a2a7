"""Running a batch so that each request gets its own rows, and a bad one fails alone."""

from collections.abc import Iterator, Sequence

from tensorq_broker.wire.tensors import Tensors

from ..admission.served import ServedSignature
from ..model.merging import Verdict
from ..model.protocol import OutOfMemory, StepError
from ..model.replicas import Misaligned
from ..model.rows import count_rows, cut, join
from .step import StepResult, merge, run_once

__all__ = ["Broken", "isolate", "merge", "rejoin", "run_once"]


class Broken(Exception):
    """An input that has worked now raises: the fault is the worker's, not a request's."""


def isolate(
    served: ServedSignature,
    requests: Sequence[Tensors],
    rows: int,
    may_spread: bool,
    error: StepError,
) -> Iterator[StepResult]:
    """Deal with requests whose step raised `error`, by halving until the guilty stand alone."""
    if isinstance(error, Misaligned) and served.merging.verdict.merges:
        served.merging.decide(Verdict(False, str(error)))
    if len(requests) > 1:
        half = len(requests) // 2
        for part in (requests[:half], requests[half:]):
            yield from _run(served, part, sum(map(count_rows, part)), may_spread)
    elif isinstance(error, Misaligned):
        yield from _run(served, requests, rows, may_spread=False)
    elif isinstance(error, OutOfMemory) and may_spread and rows > 1:
        step = _run_in_halves(served, requests[0], rows)
        yield step if served.merging.verdict.merges else StepResult(1, rows, error)
    elif fault := served.is_broken():
        raise Broken(f"an input that has worked now raises: {fault}")
    else:
        yield StepResult(1, rows, error)


def rejoin(pieces: Sequence[Tensors | StepError]) -> Tensors | StepError:
    """The result of a request that ran in several steps."""
    for piece in pieces:
        if isinstance(piece, StepError):
            return piece
    try:
        return join([piece for piece in pieces if not isinstance(piece, StepError)])
    except ValueError:
        return StepError("the request ran in several steps, and their outputs differ in shape")


def _run(
    served: ServedSignature, requests: Sequence[Tensors], rows: int, may_spread: bool
) -> Iterator[StepResult]:
    try:
        outputs = run_once(served, merge(served, requests), rows, may_spread)
    except StepError as error:
        yield from isolate(served, requests, rows, may_spread, error)
    else:
        yield StepResult(len(requests), rows, outputs)


def _run_in_halves(served: ServedSignature, inputs: Tensors, rows: int) -> StepResult:
    spans = ((0, rows // 2), (rows // 2, rows))
    steps = [s for a, b in spans for s in _run(served, [cut(inputs, a, b)], b - a, may_spread=True)]
    return StepResult(1, max(step.rows for step in steps), rejoin([step.result for step in steps]))
