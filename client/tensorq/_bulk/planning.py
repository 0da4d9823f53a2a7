"""Making a job's plan, or finding the one that an earlier run left with its output."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorq_broker.errors import Malformed, brief
from tensorq_broker.locations import shown
from tensorq_broker.wire.signatures import Signature, choose

from .._connection.session import Session
from .feeding import choose_columns, gather
from .formats.table import Table, Wishes, find_column
from .parts import Parts
from .plan import Chunk, Plan
from .sources import absolute, fingerprint, open_table, reading


@dataclass(frozen=True)
class Order:
    """What the user asked for."""

    model: str
    source: str
    out: str
    columns: Sequence[str] | None
    key: str | None
    signature: str | None
    outputs: Sequence[str] | None
    header: bool | None
    decimal: str | None


def job_id(out: str) -> str:
    """An output folder has one job, so running a command again finds it."""
    return hashlib.sha256(shown(absolute(out)).rstrip("/").encode()).hexdigest()[:12]


def make_plan(session: Session, order: Order) -> Plan:
    if order.decimal not in (None, ".", ","):
        raise Malformed(f"decimal is {brief(order.decimal)}; use '.' or ','")
    source, out = absolute(order.source), absolute(order.out)
    stamp, parts = fingerprint(source), Parts(out)
    signatures = session.describe(order.model)
    name = choose(signatures, order.signature)
    signature = _with_outputs(signatures[name], order.outputs)
    stored = parts.stored_plan()
    with open_table(source, _wishes(order, signature)) as table, reading(source):
        key = find_column(order.key, table.names) if order.key else None
        columns = choose_columns(signature, table.names, order.columns, key)
        chunks = stored.chunks if stored else table.chunks()
        plan = Plan(
            order.model, name, signature, source, stamp, out, table.dialect, columns, key, chunks
        )
        if not stored:
            _try_first_rows(plan, table)
    if stored:
        _check_same(stored, plan)
    else:
        parts.begin(plan)
    return plan


def _with_outputs(signature: Signature, wanted: Sequence[str] | None) -> Signature:
    for name in set(wanted or ()) - signature.outputs.keys():
        raise Malformed(f"there is no output {brief(name)}; the model has {[*signature.outputs]}")
    outputs = {name: signature.outputs[name] for name in wanted or signature.outputs}
    for name, spec in outputs.items():
        if spec.dtype.startswith("complex"):
            raise Malformed(f"Parquet cannot hold the complex output {name!r}; pass --outputs")
    return replace(signature, outputs=outputs)


def _wishes(order: Order, signature: Signature) -> Wishes:
    keys = [order.key] if order.key else []
    is_positional = len(signature.inputs) == 1 and not order.columns
    return Wishes(
        names=[*(order.columns or ([] if is_positional and keys else signature.inputs)), *keys],
        needs_names=bool(keys) or not is_positional,
        is_numeric=any(spec.dtype != "bytes" for spec in signature.inputs.values()),
        header=order.header,
        decimal=order.decimal,
    )


def _try_first_rows(plan: Plan, table: Table) -> None:
    """If none of them can be sent, the fault is more likely in the columns than in the rows."""
    if not plan.chunks:
        raise Malformed("it has no rows")
    sample = Chunk(0, min(plan.chunks[0].rows, 100), plan.chunks[0].offset)
    block = table.read(sample, plan.dtypes, plan.key)
    if not list(gather(block, sample.rows, plan.columns, plan.signature)):
        raise Malformed(
            f"none of its first {sample.rows} row(s) fits {plan.model}: {block.errors[0]}; "
            f"the columns taken are {brief(list(plan.dtypes))} (see --columns and --key)"
        )


def _check_same(stored: Plan, plan: Plan) -> None:
    advice = f"choose another output, or delete {shown(plan.out)}"
    if stored.source != shown(plan.source):
        raise Malformed(f"this output belongs to a job on {stored.source}; {advice}")
    if stored.fingerprint != plan.fingerprint:
        raise Malformed(f"{shown(plan.source)} has changed since this job began; {advice}")
    if stored != replace(plan, source=shown(plan.source), out=stored.out):
        raise Malformed(f"this job began with another model or other options; {advice}")
