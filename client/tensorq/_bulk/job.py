"""Beginning a job, and running or following it."""

import os
import time
from collections.abc import Callable
from itertools import takewhile

from tensorq_broker.errors import Malformed, Refused, Unavailable
from tensorq_broker.queue.bulk_store import StoredJob
from tensorq_broker.transport.address import parse_address

from .._connection.session import Session
from .._errors import BrokerUnavailable, InvalidInput, TensorqError
from .chunks import ChunkRunner
from .ledger import Ledger
from .parts import Parts
from .plan import Plan
from .planning import Order, job_id, make_plan
from .queueing import ChunkQueue


def open_queue(session: Session, rq_url: str | None) -> ChunkQueue:
    rq_url = rq_url or os.environ.get("TENSORQ_RQ_URL")
    address = parse_address(rq_url, tls_verify=session.address.tls_verify) if rq_url else None
    return ChunkQueue(address or session.address, session.namespace)


def begin(session: Session, order: Order, local: bool, rq_url: str | None) -> str:
    """Plan the job or resume it and, unless it is local, queue its chunks. Returns its id."""
    ledger = Ledger(session)
    try:
        queue = None if local else open_queue(session, rq_url)
        plan, job = make_plan(session, order), job_id(order.out)
        done = Parts(plan.out).failed_rows(len(plan.chunks))
        ledger.ask(lambda store: store.begin(job, plan.dumps(), done))
        if not ledger.end_if_complete(job) and queue:
            ledger.ask(lambda store: store.mark_queued(job))
            queue.add(job, sorted(set(ledger.missing(job)) - queue.waiting(job)))
    except Malformed as error:
        raise InvalidInput(str(error)) from None
    except (Unavailable, Refused) as error:
        raise BrokerUnavailable(str(error)) from None
    return job


def run_here(session: Session, job: str, should_stop: Callable[[], bool]) -> None:
    ledger = Ledger(session)
    with ChunkRunner(session, should_stop) as runner:
        while not should_stop() and (missing := ledger.missing(job)):
            for index in takewhile(lambda _: not should_stop(), missing):
                runner.run(job, index)
            if ledger.missing(job):  # A killed run's lease, or a fault that may pass.
                time.sleep(1)
        ledger.end_if_complete(job)


def find(session: Session, job: str) -> tuple[StoredJob, Plan]:
    found = Ledger(session).read(job)
    if found is None:
        raise TensorqError(f"there is no bulk job {job}; if Redis lost it, run it again to resume")
    return found, Plan.loads(found.plan)


def cancel(session: Session, job: str) -> None:
    if find(session, job)[0].state == "running":
        Ledger(session).ask(lambda store: store.end(job, "cancelled"))
