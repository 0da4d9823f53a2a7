"""Reading a whole file as the inputs of one request."""

from dataclasses import replace

import numpy as np

from tensorq_broker.errors import Malformed
from tensorq_broker.locations import shown
from tensorq_broker.wire.signatures import Signature
from tensorq_broker.wire.tensors import Tensors

from .._tables.frames import assemble
from .datasets import Dataset
from .order import Order
from .plan import Chunk, Extras, Plan
from .sources import absolute, list_source
from .survey import survey


def read_request(source: str, signature: Signature) -> Tensors:
    """By a bulk job's rules, except that an empty cell for a float input is NaN."""
    order = Order("", absolute(source), "")
    listing = list_source(order.source, order.source, as_files=False)
    found = survey(order, signature, listing)
    feeds, specs = found.choice.feeds, signature.inputs
    floats = {each: "nan" for n in feeds if "float" in specs[n].dtype for each in feeds[n]}
    plan = Plan("", "", signature, order.source, "", "", {}, feeds, None, found.chunks)
    if not plan.rows:
        raise Malformed(f"cannot read {shown(source)}: it has no rows")
    with Dataset(replace(plan, extras=Extras(missing=floats)), found.manifest) as dataset:
        whole = Chunk(0, plan.rows, found.chunks[0].offset)
        loaded = dataset.load(whole, np.ones(plan.rows, bool))
    for place in sorted(loaded.errors):
        raise Malformed(f"row {place} of {shown(source)}: {loaded.errors[place]}")
    return {name: assemble(loaded.groups, name, specs[name]) for name in feeds}
