"""Running one request with no Redis, through the same checks and step as any other."""

from tensorq_broker.queue.bundles import Bundle
from tensorq_broker.queue.entries import Options
from tensorq_broker.wire import codec
from tensorq_broker.wire.tensors import Tensors

from ..admission.requests import Checked
from ..admission.served_signature import ServedSignature
from .outcomes import outcomes_of
from .step import merge, run_once


def run_offline(served: ServedSignature, given: Tensors) -> Tensors:
    """Raises `Malformed` if the inputs do not fit, and `StepError` if the model raises."""
    inputs, form = served.fitter.fit(given)
    outputs = run_once(served, merge(served, [inputs]), form.rows, may_spread=False)
    bundle = Bundle("normal", Options(), False, None, ["0-0"], ["offline"], [""], [b""])
    (outcome,) = outcomes_of([Checked(bundle, served, inputs, form, None, 0)], outputs)
    return codec.decode(outcome.values[0])
