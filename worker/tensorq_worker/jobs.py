"""A request inside the worker, from its checked inputs to its encoded outcome."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from tensorq_broker import codec, json_codec
from tensorq_broker.consumer import Outcome
from tensorq_broker.entries import Entry
from tensorq_broker.errors import Malformed, printable
from tensorq_broker.tensors import Ragged, Tensor, Tensors

from .endpoint import Endpoint, Version
from .fitting import Form
from .rows import cut


@dataclass(slots=True, eq=False)
class Job:
    entry: Entry
    endpoint: Endpoint
    inputs: Tensors
    form: Form
    group: Hashable | None  # Jobs of one group may share a step. None runs whole and alone.
    rows: int
    size: int
    arrival: float  # In seconds; never in the future, whatever its entry's id says.
    next_row: int = 0  # The rows before it have gone into batches.


def admit(entry: Entry, version: Version, now: float) -> Job:
    """Decode and check one request, alone. Raises `Malformed`."""
    if entry.problem:
        raise Malformed(entry.problem)
    size, limit = len(entry.inputs), version.settings.max_request_bytes
    if size > limit:
        raise Malformed(f"the inputs have {size:,} bytes; the limit is --max-request-bytes {limit}")
    endpoint = version.endpoint(entry.options.signature)
    if entry.options.outputs:
        endpoint.check_outputs(entry.options.outputs)
    if entry.is_json:
        inputs, form = endpoint.fitter.fit(json_codec.decode(entry.inputs), from_json=True)
    else:
        inputs, form = endpoint.fitter.fit_payload(entry.inputs)
    merges = endpoint.merging.verdict.merges and form.shapes is not None
    group = (endpoint, form.shapes) if merges else None
    return Job(
        entry, endpoint, inputs, form, group, form.rows, size, min(entry.arrival_ms / 1000, now)
    )


def outcomes_of(jobs: Sequence[Job], result: Tensors | Exception) -> list[Outcome]:
    """Deal a step's outputs out to its jobs, whose rows they hold in order."""
    if isinstance(result, Exception):
        return [Outcome(job.entry, "model_error", _message(result)) for job in jobs]
    if len(jobs) == 1:
        return [_outcome(jobs[0], result)]
    first = jobs[0]
    form, wanted = first.form, first.entry.options.outputs
    if not first.endpoint.padding.trimmed and all(
        j.form == form and j.entry.options.outputs == wanted and not j.entry.is_json for j in jobs
    ):
        selected = {name: result[name] for name in wanted or result}
        if alike := codec.encode_parts(selected, len(jobs), drop_axis=form.is_one_row):
            return [Outcome(job.entry, "outputs", v) for job, v in zip(jobs, alike, strict=True)]
    spans = pairwise(accumulate([job.rows for job in jobs], initial=0))
    return [_outcome(job, cut(result, *span)) for job, span in zip(jobs, spans, strict=True)]


def _outcome(job: Job, outputs: Tensors) -> Outcome:
    entry, endpoint = job.entry, job.endpoint
    if endpoint.padding.trimmed:
        outputs = endpoint.padding.trim(outputs, job.inputs)
    if entry.options.outputs:
        outputs = {name: outputs[name] for name in entry.options.outputs}
    if job.form.is_one_row:
        specs = endpoint.signature.outputs
        outputs = {
            name: _only_row(t) if specs[name].shape is None or specs[name].has_free_rows else t
            for name, t in outputs.items()
        }
    if entry.is_json:
        return Outcome(entry, "outputs_json", json_codec.encode(outputs))
    return Outcome(entry, "outputs", codec.encode(outputs))


def refusal(entry: Entry, problem: Exception) -> Outcome:
    return Outcome(entry, "invalid_input", _message(problem))


def _only_row(tensor: Tensor) -> Tensor:
    if tensor.shape[:1] != (1,):
        return tensor
    return tensor.values if isinstance(tensor, Ragged) else tensor[0, ...]


def _message(error: Exception) -> str:
    """It may quote a request, and is read in terminals."""
    return printable(str(error)[:1000] or type(error).__name__)
