"""The ordinary step: merge a batch's rows, and run the model on them once."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorq_broker.wire.tensors import Tensors

from ..admission.served import ServedSignature
from ..model.protocol import OutOfMemory, StepError
from ..model.replicas import Misaligned
from ..model.rows import join


class StepResult(NamedTuple):
    """What came of the next few of a batch's requests, which ran together."""

    requests: int
    rows: int
    result: Tensors | StepError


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
