"""What a client may send: only what every live worker of the model understands."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..transport.link import Link
from ..wire import signatures
from ..wire.signatures import Signature
from . import scripts
from .keys import Keys


@dataclass(frozen=True)
class Offer:
    """With no live worker, it offers nothing."""

    has_workers: bool = False
    features: frozenset[str] = frozenset()
    packing: frozenset[str] = frozenset()  # The signatures whose calls may be packed.
    max_batch_size: int = 0
    signatures: Mapping[str, Signature] = field(default_factory=dict)


def read_offer(link: Link, keys: Keys) -> Offer:
    now, published, reports = link.run(scripts.OFFER, [keys.workers, keys.model], [])
    workers = [w for w in map(json.loads, reports) if now - w["seen_at"] <= w["lease_ms"]]
    if not workers:
        return Offer()

    def common(name: str) -> frozenset[str]:
        return frozenset.intersection(*(frozenset(worker.get(name, ())) for worker in workers))

    smallest = min(worker["max_batch_size"] for worker in workers)
    return Offer(True, common("features"), common("packing"), smallest, signatures.loads(published))
