"""What a worker publishes about itself."""

from dataclasses import dataclass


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
