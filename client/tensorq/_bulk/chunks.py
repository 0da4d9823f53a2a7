"""Running one chunk: read it, score it, and publish its part, under a lease."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tensorq_broker.errors import Malformed
from tensorq_broker.locations import shown
from tensorq_broker.queue.bulk_store import BulkStore

from .._connection.session import Session
from .._errors import BrokerUnavailable, Cancelled, TensorqError
from .feeding import gather
from .formats.table import Table
from .ledger import Ledger
from .parts import Parts, build_part
from .plan import Plan
from .scoring import score
from .sources import fingerprint, open_table, reading

_MAX_TRIES = 5
_WATCH_EVERY = 1.0


class ChunkRunner(ExitStack):
    """Keeps the last job's file open, as its next chunk most often lies just ahead."""

    def __init__(self, session: Session, should_stop: Callable[[], bool] = lambda: False) -> None:
        super().__init__()
        self._session = session
        self._ledger = Ledger(session)
        self._should_stop = should_stop
        self._open: tuple[Plan, Table] | None = None

    def run(self, job: str, index: int) -> None:
        """Does nothing if the chunk needs no work now. A lasting fault fails the whole job."""
        ledger, holder = self._ledger, secrets.token_hex(8)
        found = ledger.read(job)
        if found is None or found.state != "running" or index in found.failed_rows:
            return
        if not ledger.ask(lambda store: store.lease(job, index, holder)):
            return
        plan, tries = Plan.loads(found.plan), 0
        try:
            tries = ledger.ask(lambda store: store.count_try(job, index))
            if tries > _MAX_TRIES:
                raise Malformed(f"chunk {index} was begun {_MAX_TRIES} times, and never finished")
            with self._watched(job, index, holder) as session:
                failed = self._score(session, plan, index)
            ledger.ask(lambda store: store.note_done(job, index, failed))
            if ledger.end_if_complete(job):
                Parts(plan.out).sweep()
        except (Malformed, Cancelled) as error:
            ledger.fail(job, str(error))
        except TensorqError:  # Stopped, or Redis is away: no fault of the chunk's.
            ledger.ask(lambda store: store.count_try(job, index, -1))
        except Exception as error:  # A filesystem's, of any kind. It may pass.
            self._open = None
            if tries == _MAX_TRIES:
                ledger.fail(job, f"chunk {index} failed: {shown(repr(error))}")
        finally:
            with suppress(BrokerUnavailable):
                ledger.ask(lambda store: store.release(job, index))

    def _score(self, session: Session, plan: Plan, index: int) -> int:
        parts, chunk = Parts(plan.out), plan.chunks[index]
        if parts.has(index):
            return parts.failed_in(index)
        if self._open is None or self._open[0] != plan:
            self.close()
            self._open = (plan, self.enter_context(open_table(plan.source, plan.dialect)))
        try:
            with reading(plan.source):
                block = self._open[1].read(chunk, plan.dtypes, plan.key)
                groups = list(gather(block, chunk.rows, plan.columns, plan.signature))
        finally:
            if fingerprint(plan.source) != plan.fingerprint:
                raise Malformed(f"{shown(plan.source)} has changed since this job began")
        answers = score(session, plan, groups, block.errors)
        return parts.write(index, build_part(plan, chunk, block.keys, answers, block.errors))

    @contextmanager
    def _watched(self, job: str, index: int, holder: str) -> Iterator[Session]:
        """A session that is closed, which ends its waits, if the job or this process is stopped."""
        session, is_over = self._session.twin(), threading.Event()

        def is_wanted(store: BulkStore) -> bool:
            store.lease(job, index, holder)
            return store.is_running(job)

        def watch() -> None:
            while not is_over.wait(_WATCH_EVERY):
                with suppress(TensorqError):
                    if self._should_stop() or not self._ledger.ask(is_wanted):
                        session.close()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield session
        finally:
            is_over.set()
            session.close()
