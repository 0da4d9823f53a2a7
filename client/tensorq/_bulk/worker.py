"""A bulk worker: it runs chunks, and queues again those that a dead one left."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tensorq_broker.errors import Malformed, Unavailable
from tensorq_broker.queue.bulk_store import BulkStore

from .._connection.session import Session
from .._errors import TensorqError
from .chunks import ChunkRunner
from .ledger import Ledger
from .queueing import ChunkQueue

_PATROL_EVERY = 3.0


def work(
    session: Session,
    queue: ChunkQueue,
    should_stop: Callable[[], bool],
    on_chunk: Callable[[str, int], None],
) -> None:
    ledger = Ledger(session)
    ledger.ask(BulkStore.note_worker)
    threading.Thread(target=_patrol, args=(ledger, queue, should_stop), daemon=True).start()
    with ChunkRunner(session, should_stop) as runner:

        def run(job: str, index: int) -> None:
            on_chunk(job, index)
            runner.run(job, index)

        while not should_stop():
            try:
                queue.work(run, should_stop)
            except Unavailable:
                time.sleep(1)


def _patrol(ledger: Ledger, queue: ChunkQueue, should_stop: Callable[[], bool]) -> None:
    """RQ notices a dead worker only after a job's whole timeout, so chunks have leases."""
    suspected: dict[str, set[int]] = {}
    while not should_stop():
        with suppress(TensorqError, Unavailable, Malformed):
            ledger.ask(BulkStore.note_worker)
            found = {job: _adrift(ledger, queue, job) for job in ledger.ask(BulkStore.jobs)}
            for job, chunks in found.items():
                # Only at the second look: between the queue and its lease, any chunk is adrift.
                if lost := chunks & suspected.get(job, set()):
                    queue.add(job, sorted(lost), at_front=True)
                    chunks -= lost
            suspected = found
        time.sleep(_PATROL_EVERY)


def _adrift(ledger: Ledger, queue: ChunkQueue, job: str) -> set[int]:
    """Chunks that are neither done, nor waiting, nor leased."""
    if not ledger.ask(lambda store: store.is_running(job)) or ledger.end_if_complete(job):
        return set()
    found = ledger.read(job)
    taken = set(ledger.missing(job)) - queue.waiting(job) if found and found.is_queued else set()
    return ledger.ask(lambda store: {index for index in taken if not store.is_leased(job, index)})
