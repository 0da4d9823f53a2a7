"""Making a job's plan, or finding the one that an earlier run left with its output."""

import hashlib
import time
from dataclasses import replace

import numpy as np

from tensorq_broker.errors import Malformed, brief
from tensorq_broker.locations import shown
from tensorq_broker.wire.signatures import Signature, choose

from .._connection.session import Session
from .._errors import UnknownModel
from .causes import remedy_for
from .datasets import Dataset
from .manifest import Manifest, Member
from .order import Choice, Order, as_list
from .parts import Parts
from .plan import Extras, Plan
from .scoring import Scorer
from .sources import Listed, Listing, absolute, list_source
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
    advice = f"choose another output, or delete {shown(order.out)}"
    other_options = Malformed(f"this job began with another model or other options; {advice}")
    if stored.source != shown(order.source):
        raise Malformed(f"this output belongs to a job on {stored.source}; {advice}")
    if order.files != stored.extras.files:
        raise other_options
    manifest = parts.manifest(stored)
    members = (
        manifest.members if manifest else [Member(listing.files[0].path, "", 0, stored.dialect)]
    )
    # A broken image may be replaced before its row is tried again.
    is_mended = order.files and order.retry_failed and _paths(members) == _paths(listing.files)
    if stored.fingerprint != listing.fingerprint and not is_mended:
        change = _change(members, listing) if manifest else ""
        raise Malformed(f"{shown(order.source)} has changed since this job began{change}; {advice}")
    is_same_label = stored.extras.label is not None and order.version == stored.extras.label
    version = stored.extras.version if is_same_label else _version(session, order)
    name, signature = _signature(session, order, version)
    if order.files:
        choice: Choice | None = survey(order, signature, listing).choice
    else:
        choice = choose_again(order, signature, listing, members[0])
    if choice is None:
        raise other_options
    extras = replace(_extras(order, listing, choice, version), retry=stored.extras.retry)
    plan = replace(stored, model=order.model, signature_name=name, signature=signature)
    plan = replace(plan, columns=choice.feeds, key=choice.key, extras=extras)
    is_new_retry = order.retry_failed and (
        (extras, listing.fingerprint) != (stored.extras, stored.fingerprint)
        or not stored.extras.retry
        or len(parts.finished(stored)) == len(stored.chunks)
    )
    # A retry may bring other values for the empty cells, and another version.
    old = stored.extras
    settled = replace(extras, missing=old.missing, version=old.version, label=old.label)
    if replace(plan, extras=settled if is_new_retry else extras) != stored:
        raise other_options
    plan = replace(plan, source=order.source, out=order.out, fingerprint=listing.fingerprint)
    if is_new_retry:
        plan = replace(plan, format=2, extras=replace(extras, retry=extras.retry + 1))
        Dataset(plan, manifest)  # This checks the values for the empty cells.
        parts.begin(plan, None, "")
    return plan


def _extras(order: Order, listing: Listing, choice: Choice, version: int | None) -> Extras:
    return Extras(
        has_manifest=not listing.is_one_file,
        files=order.files,
        keep=choice.keep,
        missing=choice.missing,
        flat=order.flat,
        version=version,
        label=None if version is None or str(order.version).isdigit() else str(order.version),
    )


def _version(session: Session, order: Order) -> int | None:
    """A label is resolved here, once, so that moving it does not change a job's version."""
    if order.version is None:
        return None
    _signature(session, order, order.version)
    if str(order.version).isdigit():
        return int(order.version)
    raise Malformed(f"the workers do not say which version is {brief(order.version)}")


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


def _paths(files: list[Member] | list[Listed]) -> list[str]:
    return [each.path for each in files]


def _change(members: list[Member], listing: Listing) -> str:
    before = {each.path: each.fingerprint for each in members}
    now = {
        each.path: each.fingerprint for each in listing.files if each.size or each.path in before
    }
    for path in sorted(before.keys() | now.keys()):
        if before.get(path) != now.get(path):
            how = "is new" if path not in before else "is gone" if path not in now else "differs"
            return f": {shown(path)} {how}"
    return ""
