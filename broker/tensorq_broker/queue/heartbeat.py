"""What a worker publishes about itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field

# What this release's workers understand, beyond the first release of format 1.
FEATURES = ("payload",)


@dataclass(frozen=True)
class Heartbeat:
    """What a worker says of itself in the `workers` hash. Times are ms on Redis's clock."""

    version: int
    devices: list[str]
    rows_per_replica: list[int]
    max_batch_size: int
    merging: list[str]  # The signatures whose rows it has found independent.
    lease_ms: int
    step_started_at: int | None
    # Its FEATURES, and the signatures that it takes in packs.
    features: Sequence[str] = field(default=(), kw_only=True)
    packing: Sequence[str] = field(default=(), kw_only=True)
