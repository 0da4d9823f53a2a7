"""A request inside the worker, from its checked inputs to its encoded outcome."""

from collections.abc import Hashable
from dataclasses import dataclass

from tensorq_broker import codec, json_codec
from tensorq_broker.consumer import Outcome
from tensorq_broker.entries import Entry
from tensorq_broker.errors import Malformed, printable
from tensorq_broker.tensors import Ragged, Tensor, Tensors

from .endpoint import Endpoint, Version
from .fitting import Form


@dataclass(slots=True, eq=False)
class Job:
    entry: Entry
    endpoint: Endpoint
    inputs: Tensors
    form: Form
    group: Hashable | None  # Jobs of one group may share a step. None runs whole and alone.
    rows: int
    size: int
    next_row: int = 0  # The rows before it have gone into batches.


def admit(entry: Entry, version: Version) -> Job:
    """Decode and check one request, alone. Raises `Malformed`."""
    if entry.problem:
        raise Malformed(entry.problem)
    size, limit = len(entry.inputs), version.settings.max_request_bytes
    if size > limit:
        raise Malformed(f"the inputs have {size:,} bytes; the limit is --max-request-bytes {limit}")
    endpoint = version.endpoint(entry.options.signature)
    if entry.options.outputs:
        endpoint.check_outputs(entry.options.outputs)
    given = json_codec.decode(entry.inputs) if entry.is_json else codec.decode(entry.inputs)
    inputs, form = endpoint.fitter.fit(given, entry.is_json)
    merges = endpoint.merging.verdict.merges and form.shapes is not None
    return Job(
        entry, endpoint, inputs, form, (endpoint, form.shapes) if merges else None, form.rows, size
    )


def outcome_of(job: Job, result: Tensors | Exception) -> Outcome:
    entry = job.entry
    if isinstance(result, Exception):
        return Outcome(entry, "model_error", _message(result))
    if entry.options.outputs:
        result = {name: result[name] for name in entry.options.outputs}
    if job.form.is_one_row:
        specs = job.endpoint.signature.outputs
        result = {
            name: _only_row(tensor)
            if not specs[name].shape or specs[name].has_free_rows
            else tensor
            for name, tensor in result.items()
        }
    if entry.is_json:
        return Outcome(entry, "outputs_json", json_codec.encode(result))
    return Outcome(entry, "outputs", codec.encode(result))


def refusal(entry: Entry, problem: Malformed) -> Outcome:
    return Outcome(entry, "invalid_input", _message(problem))


def _only_row(tensor: Tensor) -> Tensor:
    if tensor.shape[:1] != (1,):
        return tensor
    return tensor.values if isinstance(tensor, Ragged) else tensor[0, ...]


def _message(error: Exception) -> str:
    """It may quote a request, and is read in terminals."""
    return printable(str(error)[:1000])
