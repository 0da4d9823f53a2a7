"""Making a job's plan, or finding the one that an earlier run left with its output."""

import hashlib
import time
from dataclasses import replace

import numpy as np

from tensorq_broker.errors import Malformed, brief
from tensorq_broker.locations import shown
from tensorq_broker.wire.signatures import Signature, choose

from .._connection.session import Session
from .._errors import UnknownModel, UnknownVersion
from .causes import remedy_for
from .datasets import Dataset, missing_values
from .manifest import Manifest, Member
from .order import Choice, Order, as_list
from .parts import Parts
from .plan import Extras, Plan
from .scoring import Scorer
from .sources import Listing, absolute, list_source
from .survey import choose_again, survey

_TRIED_ROWS = 100


def job_id(out: str) -> str:
    """An output folder has one job, so running a command again finds it."""
    return hashlib.sha256(shown(absolute(out)).rstrip("/").encode()).hexdigest()[:12]


def make_plan(session: Session, order: Order) -> Plan:
    order = replace(order, source=absolute(order.source), out=absolute(order.out))
    parts = Parts(order.out)
    listing = list_source(order.source, order.out, order.files)
    if stored := parts.stored_plan():
        return _resumed(session, order, listing, stored, parts)
    version = _version(session, order)
    name, signature = _signature(session, order, version)
    found = survey(order, signature, listing)
    extras = _extras(order, listing, found.choice, version)
    plan = Plan(
        model=order.model,
        signature_name=name,
        signature=signature,
        source=order.source,
        fingerprint=listing.fingerprint,
        out=order.out,
        dialect=found.manifest.members[0].dialect,
        columns=found.choice.feeds,
        key=found.choice.key,
        chunks=found.chunks,
        format=2 if found.needs_format_2 or order.map or extras != Extras() else 1,
        extras=extras,
    )
    manifest = found.manifest if extras.has_manifest else None
    _try_first_rows(session, plan, manifest)
    parts.begin(plan, manifest, found.note)
    return plan


def _resumed(session: Session, order: Order, listing: Listing, stored: Plan, parts: Parts) -> Plan:
    """The stored plan keeps its dialect and chunks, so every row keeps its number."""
    manifest = parts.manifest(stored)
    first = (
        manifest.members[0] if manifest else Member(listing.files[0].path, "", 0, stored.dialect)
    )
    _check_same_source(order, listing, stored, manifest)
    is_same_label = stored.extras.label is not None and order.version == stored.extras.label
    version = stored.extras.version if is_same_label else _version(session, order)
    name, signature = _signature(session, order, version)
    if (choice := choose_again(order, signature, listing, first)) is None:
        raise _other_job(order)
    plan = replace(
        stored,
        model=order.model,
        signature_name=name,
        signature=signature,
        source=order.source,
        fingerprint=listing.fingerprint,
        out=order.out,
        columns=choice.feeds,
        key=choice.key,
        extras=replace(_extras(order, listing, choice, version), retry=stored.extras.retry),
    )
    is_unchanged = (plan.extras, plan.fingerprint) == (stored.extras, stored.fingerprint)
    if _fixed_part(plan) != _fixed_part(stored) or not (is_unchanged or order.retry_failed):
        raise _other_job(order)
    if not order.retry_failed:
        return plan
    if is_unchanged and stored.extras.retry and len(parts.finished(stored)) < len(stored.chunks):
        return plan  # The last retry was cut off, and goes on.
    plan = replace(plan, format=2, extras=replace(plan.extras, retry=plan.extras.retry + 1))
    missing_values(plan)  # Refuse a bad one before the plan is stored.
    parts.begin(plan, None, "")
    return plan


def _fixed_part(plan: Plan) -> Plan:
    """The plan without its locations, and without what a retry may change."""
    extras = replace(plan.extras, missing={}, version=None, label=None)
    return replace(plan, source="", fingerprint="", out="", extras=extras)


def _check_same_source(
    order: Order, listing: Listing, stored: Plan, manifest: Manifest | None
) -> None:
    if stored.source != shown(order.source):
        raise _other_job(order, f"this output belongs to a job on {stored.source}")
    if order.files != stored.extras.files:
        raise _other_job(order)
    if stored.fingerprint == listing.fingerprint:
        return
    changed = f"{shown(order.source)} has changed since this job began"
    if manifest is None:
        raise _other_job(order, changed)
    before = {each.path: each.fingerprint for each in manifest.members}
    now = {each.path: each.fingerprint for each in listing.files}
    if order.files and order.retry_failed and before.keys() == now.keys():
        return  # A broken file may be replaced before its row is tried again.
    # The manifest leaves out files of tables that are empty.
    paths = before.keys() | {each.path for each in listing.files if each.size or order.files}
    for path in sorted(path for path in paths if before.get(path) != now.get(path)):
        how = "is new" if path not in before else "is gone" if path not in now else "differs"
        raise _other_job(order, f"{changed}: {shown(path)} {how}")
    raise _other_job(order, changed)


def _other_job(
    order: Order, cause: str = "this job began with another model or other options"
) -> Malformed:
    return Malformed(f"{cause}; choose another output, or delete {shown(order.out)}")


def _extras(order: Order, listing: Listing, choice: Choice, version: int | None) -> Extras:
    return Extras(
        has_manifest=not listing.is_one_file,
        files=order.files,
        keep=choice.keep,
        missing=choice.missing,
        flat=order.flat,
        version=version,
        label=None if version is None or str(order.version).isdecimal() else str(order.version),
    )


def _version(session: Session, order: Order) -> int | None:
    """A label is resolved here, once, so that moving it does not change a job's version."""
    if order.version is None:
        return None
    _signature(session, order, order.version)  # It waits for the model, and checks the name.
    model, name = order.model, str(order.version)
    if name.isdecimal():
        return int(name)
    if (number := session.ask(lambda inspector: inspector.version_of(model, name))) is None:
        raise UnknownVersion(session.ask(lambda inspector: inspector.no_version(model, name)))
    return number


def _signature(session: Session, order: Order, version: int | str | None) -> tuple[str, Signature]:
    """Waits for the model's first worker to publish it."""
    began, timeout = time.monotonic(), order.model_timeout
    while True:
        try:
            signatures = session.describe(order.model, version)
            break
        except UnknownModel:
            if timeout is not None and time.monotonic() - began >= timeout:
                raise
            time.sleep(0.2)
    name = choose(signatures, order.signature)
    signature, wanted = signatures[name], as_list(order.outputs)
    for each in set(wanted) - signature.outputs.keys():
        raise Malformed(f"there is no output {brief(each)}; the model has {[*signature.outputs]}")
    outputs = {each: signature.outputs[each] for each in wanted or signature.outputs}
    for each, spec in outputs.items():
        if spec.dtype.startswith("complex") or spec.sparse:
            kind = "sparse" if spec.sparse else "complex"
            raise Malformed(f"Parquet cannot hold the {kind} output {each!r}; pass --outputs")
    return name, replace(signature, outputs=outputs)


def _try_first_rows(session: Session, plan: Plan, manifest: Manifest | None) -> None:
    """If none of them can be sent, the fault is more likely in the columns than in the rows."""
    if not plan.chunks:
        raise Malformed(f"cannot read {shown(plan.source)}: it has no rows")
    sample = plan.chunks[0]._replace(rows=min(plan.chunks[0].rows, _TRIED_ROWS))
    with Dataset(plan, manifest) as dataset:
        loaded = dataset.load(sample, np.ones(sample.rows, bool))
    error = Scorer(session, plan).refusal(loaded.groups) if loaded.groups else loaded.errors[0]
    if error:
        taken = [name for names in plan.columns.values() for name in names]
        raise Malformed(
            f"cannot read {shown(plan.source)}: none of its first {sample.rows} row(s) fits "
            f"{plan.model}: {error}; the columns taken are {brief(taken)}; "
            f"{remedy_for(error) or 'see --columns, --map and --key'}"
        )
