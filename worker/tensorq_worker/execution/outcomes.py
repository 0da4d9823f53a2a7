"""Dealing a step's outputs out to its requests."""

from collections.abc import Hashable, Sequence
from itertools import accumulate, groupby, pairwise

from tensorq_broker.queue.consumer import Outcome
from tensorq_broker.wire import codec, json_codec
from tensorq_broker.wire.tensors import Ragged, Tensor, Tensors

from ..admission.requests import Checked, singles_of
from ..model.rows import cut


def outcomes_of(requests: Sequence[Checked], result: Tensors | Exception) -> list[Outcome]:
    """`result` holds the requests' rows in order."""
    if isinstance(result, Exception):
        return [Outcome.failure(request.bundle, "model_error", result) for request in requests]
    if len(requests) == len(requests[0].bundle) == 1:
        return [_outcome(requests[0], result)]
    outcomes, start = [], 0
    for _, group in groupby(requests, _wishes):
        alike = list(group)
        outputs = cut(result, start, start := start + sum([request.rows for request in alike]))
        outcomes += _together(alike, outputs) or _one_by_one(alike, outputs)
    return outcomes


def _wishes(request: Checked) -> Hashable:
    return request.form, request.bundle.options.outputs, request.bundle.is_json


def _together(requests: list[Checked], outputs: Tensors) -> list[Outcome]:
    """For requests with the same wishes. Gives none if their outputs must be encoded one by one."""
    first, ends = (
        requests[0],
        list(accumulate([len(request.bundle) for request in requests], initial=0)),
    )
    if ends[-1] == 1 or first.bundle.is_json or first.served.padding.trimmed:
        return []
    selected = {name: outputs[name] for name in first.bundle.options.outputs or outputs}
    values = codec.encode_parts(selected, ends[-1], drop_axis=first.form.is_one_row)
    if values is None:
        return []
    spans = zip(requests, pairwise(ends), strict=True)
    return [
        Outcome(request.bundle, "outputs", values[start:stop]) for request, (start, stop) in spans
    ]


def _one_by_one(requests: list[Checked], outputs: Tensors) -> list[Outcome]:
    singles, rows = singles_of(requests), requests[0].form.rows
    return [_outcome(one, cut(outputs, i * rows, (i + 1) * rows)) for i, one in enumerate(singles)]


def _outcome(one: Checked, outputs: Tensors) -> Outcome:
    bundle, served = one.bundle, one.served
    if served.padding.trimmed:
        outputs = served.padding.trim(outputs, one.inputs)
    if bundle.options.outputs:
        outputs = {name: outputs[name] for name in bundle.options.outputs}
    if one.form.is_one_row:
        specs = served.signature.outputs
        outputs = {
            name: _only_row(t) if specs[name].shape is None or specs[name].has_free_rows else t
            for name, t in outputs.items()
        }
    if bundle.is_json:
        return Outcome(bundle, "outputs_json", [json_codec.encode(outputs).encode()])
    return Outcome(bundle, "outputs", [codec.encode(outputs)])


def _only_row(tensor: Tensor) -> Tensor:
    if tensor.shape[:1] != (1,):
        return tensor
    return tensor.values if isinstance(tensor, Ragged) else tensor[0, ...]
