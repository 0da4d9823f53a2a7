"""A bulk job, as its caller sees it."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tensorq_broker.locations import shown
from tensorq_broker.queue.bulk_store import BulkState

from ._base import BaseClient
from ._connection.session import Session
from ._errors import WaitTimeout


@dataclass(frozen=True)
class BulkStatus:
    id: str
    model: str
    source: str
    out: str
    state: BulkState
    rows: int
    rows_done: int  # Those in finished parts, with or without an error.
    rows_failed: int
    message: str  # Why the job failed.


class BulkJob:
    def __init__(self, session: Session, id: str, local: bool = False) -> None:
        self.id = id
        self._session = session
        self._local = local

    def status(self) -> BulkStatus:
        from ._bulk import job

        found, plan = job.find(self._session, self.id)
        done = sum(plan.chunks[index].rows for index in found.failed_rows)
        about = self.id, plan.model, shown(plan.source), shown(plan.out), found.state
        return BulkStatus(*about, plan.rows, done, sum(found.failed_rows.values()), found.message)

    def wait(self, timeout: float | None = None) -> BulkStatus:
        """Wait until the job is no longer running. A local job runs inside this call."""
        from ._bulk import job

        began = time.monotonic()

        def is_late() -> bool:
            return timeout is not None and time.monotonic() - began >= timeout

        if self._local:
            job.run_here(self._session, self.id, is_late)
        while (status := self.status()).state == "running":
            if is_late():
                raise WaitTimeout(
                    f"bulk job {self.id} has done {status.rows_done} of {status.rows} rows"
                )
            time.sleep(0.1)
        return status

    def cancel(self) -> bool:
        """Returns whether the job is now cancelled. Its parts stay, so it can be resumed."""
        from ._bulk import job

        job.cancel(self._session, self.id)
        return self.status().state == "cancelled"

    def __repr__(self) -> str:
        return f"<BulkJob {self.id}>"


class BulkCalls(BaseClient):
    """The part of `Client` that begins bulk jobs."""

    def bulk(
        self,
        model: str,
        source: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        key: str | None = None,
        signature: str | None = None,
        outputs: Sequence[str] | None = None,
        header: bool | None = None,
        decimal: str | None = None,
        local: bool = False,
        rq_url: str | None = None,
    ) -> BulkJob:
        """Begin or resume scoring a file into a Parquet data set. Needs the `bulk` extra."""
        from ._bulk.job import begin
        from ._bulk.planning import Order

        paths = os.fspath(source), os.fspath(out)
        order = Order(model, *paths, columns, key, signature, outputs, header, decimal)
        return BulkJob(self._session, begin(self._session, order, local, rq_url), local)
