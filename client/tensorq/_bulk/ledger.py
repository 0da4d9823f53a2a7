"""The jobs' progress in Redis, asked through a session so that an outage is waited out."""

from collections.abc import Callable
from typing import TypeVar

from tensorq_broker.queue.bulk_store import BulkStore, StoredJob

from .._connection.session import Session
from .plan import load_plan

T = TypeVar("T")


class Ledger:
    def __init__(self, session: Session) -> None:
        self._session = session

    def ask(self, question: Callable[[BulkStore], T]) -> T:
        return self._session.ask(lambda each: question(BulkStore(each.link, each.namespace)))

    def read(self, job: str) -> StoredJob | None:
        return self.ask(lambda store: store.read(job))

    def fail(self, job: str, message: str) -> None:
        self.ask(lambda store: store.end(job, "failed", message))

    def missing(self, job: str) -> list[int]:
        """The chunks that are not done, if the job is running."""
        found = self.read(job)
        if found is None or found.state != "running":
            return []
        return [i for i in range(len(load_plan(found.plan).chunks)) if i not in found.failed_rows]

    def end_if_complete(self, job: str) -> bool:
        is_complete = not self.missing(job) and self.ask(lambda store: store.is_running(job))
        if is_complete:
            self.ask(lambda store: store.end(job, "done"))
        return is_complete
