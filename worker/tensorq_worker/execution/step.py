"""The ordinary step: merge a batch's rows, and run the model on them once."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorq_broker.wire.tensors import Tensors

from ..admission.served import ServedSignature
from ..model.protocol import OutOfMemory
from ..model.replicas import Misaligned
from ..model.rows import join


class StepResult(NamedTuple):
    """What the model gave for some requests that ran together."""

    requests: int
    rows: int
    # Or an error's message. The exception is not kept, since its traceback holds the inputs.
    outputs: Tensors | str


def merge(served: ServedSignature, requests: Sequence[Tensors]) -> Tensors:
    try:
        return join(served.padding.pad(requests) if served.padding.fills else requests)
    except MemoryError:
        raise OutOfMemory("out of memory while padding and merging") from None


def run_once(served: ServedSignature, merged: Tensors, rows: int, may_spread: bool) -> Tensors:
    if may_spread and not served.merging.verdict.merges:
        raise Misaligned(served.merging.verdict.reason)  # Found since it was admitted.
    if may_spread:
        return served.replicas.run_spread(served.name, merged, served.share_sizes)
    return served.replicas.run_whole(served.name, merged, rows)


def rejoin(pieces: Sequence[StepResult]) -> StepResult:
    """The result of one request that ran in several steps."""
    rows = max(piece.rows for piece in pieces)
    outputs = []
    for piece in pieces:
        if isinstance(piece.outputs, str):
            return StepResult(1, rows, piece.outputs)
        outputs.append(piece.outputs)
    try:
        return StepResult(1, rows, join(outputs))
    except ValueError:
        return StepResult(
            1, rows, "the request ran in several steps, whose outputs differ in shape"
        )
