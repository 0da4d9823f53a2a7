"""Strays: requests that name a version which this worker does not serve."""

import random
from contextlib import suppress

from tensorq_broker.errors import Unavailable
from tensorq_broker.queue.bundles import Bundle
from tensorq_broker.queue.consumer import Consumer
from tensorq_broker.queue.heartbeat import Choices, no_version
from tensorq_broker.queue.settling import Outcome

from ..admission.lineup import Lineup
from ..execution.leases import Leases


def pass_on(
    strays: list[Bundle], lineup: Lineup, consumer: Consumer, leases: Leases
) -> list[Outcome]:
    """Give each to a live worker that has its version. Returns the failures of the others."""
    try:
        others = consumer.other_workers()
    except Unavailable:
        leases.release(strays)  # They are reclaimed after a lease.
        return []
    failures = []
    for bundle in strays:
        name = str(bundle.options.version)
        if able := [w for w, its in others.items() if its.has(name)]:
            with suppress(Unavailable):
                consumer.pass_on(bundle, random.choice(able))
            leases.release([bundle])
        elif leases.is_after_outage():
            leases.release([bundle])
        else:
            served = [*others.values(), Choices(list(lineup.versions), lineup.labels)]
            message = no_version(consumer.keys.name, name, served)
            failures.append(Outcome.failure(bundle, "unknown_version", message))
    return failures
