"""What a worker's heartbeat says of one model."""

from tensorq_broker.queue.heartbeat import FEATURES, Heartbeat

from ..admission.lineup import Lineup
from ..admission.packs import takes_packs
from ..telemetry.meter import Meter

# A resting model holds no request, so it can report seldom, whatever its lease.
RESTING_REPORT_SECONDS = 5.0


def heartbeat_of(lineup: Lineup, meter: Meter, is_active: bool, step_at: int | None) -> Heartbeat:
    version, settings = lineup.serving, lineup.serving.settings
    lease = settings.lease if is_active else max(settings.lease, 3 * RESTING_REPORT_SECONDS)
    # A request that names no version may meet the canary, so these hold for all that are loaded.
    loaded = [served for each in lineup.versions.values() for served in each.signatures.values()]
    unmerged = {served.name for served in loaded if not served.merging.verdict.merges}
    unpacked = {served.name for served in loaded if not takes_packs(served, settings)}
    return Heartbeat(
        version=version.number,
        devices=list(version.model.devices),
        rows_per_replica=version.replicas.rows,
        max_batch_size=settings.max_batch_size,
        merging=[name for name in version.signatures if name not in unmerged],
        features=FEATURES,
        packing=[name for name in version.signatures if name not in unpacked],
        lease_ms=round(lease * 1000),
        step_started_at=step_at,
        versions=sorted(lineup.versions),
        labels=lineup.labels,
        canary=lineup.canary.version if lineup.canary else None,
        shadow=lineup.shadow.version.number if lineup.shadow else None,
        held_back={str(number): reason for number, reason in lineup.held_back.items()},
        by_version={str(number): each.recent() for number, each in meter.by_version.copy().items()},
        state="active" if is_active else "resting" if lineup.is_loaded else "unloaded",
    )
