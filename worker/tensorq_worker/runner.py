"""One batch's way through the worker: start, merge, step, split, settle."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from tensorq_broker.tensors import Tensors

from .isolation import Step, isolate, merge, rejoin, run_once, split
from .jobs import Job, outcome_of
from .leases import Leases
from .meter import Meter
from .model import StepError
from .rows import cut
from .scheduler import Batch


@dataclass
class _Progress:
    """A request that takes several steps, which may run on several threads."""

    rows_left: int
    may_run: bool | None = None  # None until it is started.
    pieces: dict[int, Tensors | StepError] = field(default_factory=dict)
    batch_rows: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Runner:
    def __init__(self, leases: Leases, meter: Meter, concurrency: int) -> None:
        self._leases = leases
        self._meter = meter
        self._slots = threading.Semaphore(concurrency)
        self._one_at_a_time = threading.Lock()
        self._progress: dict[Job, _Progress] = {}

    def run(self, batch: Batch, step_ended: Callable[[float | None], None]) -> None:
        """Calls `step_ended` once, as soon as the replicas are free again."""
        if batch.span is not None:
            self._run_piece(batch.jobs[0], batch.span, step_ended)
            return
        version = batch.jobs[0].endpoint.version
        started = self._leases.start([job.entry for job in batch.jobs], version)
        jobs = [job for job, may_run in zip(batch.jobs, started, strict=True) if may_run]
        if jobs:
            self.run_started(jobs, step_ended)
        else:
            step_ended(None)

    def run_started(self, jobs: list[Job], step_ended: Callable[[float | None], None]) -> None:
        first, remaining = jobs[0], iter(jobs)
        rows = sum([job.rows for job in jobs])
        for step in self._step(first, [job.inputs for job in jobs], rows, step_ended):
            outcomes = list(map(outcome_of, islice(remaining, len(step.results)), step.results))
            self._leases.settle(outcomes, first.endpoint.version, step.rows)

    def run_suspect(self, job: Job, max_rows: int) -> None:
        """Run a request that is started already, in as many steps as it needs."""
        if job.group is None or job.rows <= max_rows:
            self.run_started([job], lambda _: None)
            return
        self._progress[job] = _Progress(job.rows, may_run=True)
        for start in range(0, job.rows, max_rows):
            self._run_piece(job, (start, min(start + max_rows, job.rows)), lambda _: None)

    def _run_piece(
        self, job: Job, span: tuple[int, int], step_ended: Callable[[float | None], None]
    ) -> None:
        rows, version = span[1] - span[0], job.endpoint.version
        progress = self._progress.setdefault(job, _Progress(job.rows))
        with progress.lock:
            if progress.may_run is None:
                (progress.may_run,) = self._leases.start([job.entry], version)
        if progress.may_run:
            (step,) = self._step(job, [cut(job.inputs, *span)], rows, step_ended)
            progress.pieces[span[0]] = step.results[0]
            progress.batch_rows = max(progress.batch_rows, step.rows)
            if isinstance(step.results[0], StepError):
                progress.may_run = False
        else:
            step_ended(None)
        with progress.lock:
            progress.rows_left -= rows
            if progress.rows_left:
                return
        del self._progress[job]
        if progress.pieces:
            result = rejoin([progress.pieces[start] for start in sorted(progress.pieces)])
            self._leases.settle([outcome_of(job, result)], version, progress.batch_rows)

    def _step(
        self,
        first: Job,
        requests: list[Tensors],
        rows: int,
        step_ended: Callable[[float | None], None],
    ) -> list[Step]:
        endpoint, may_spread = first.endpoint, first.group is not None
        merged: Tensors | StepError
        try:
            merged = merge(endpoint, requests)
        except StepError as error:
            merged = error
        steps = None
        with self._one_at_a_time if endpoint.writes_state else self._slots:
            began = time.monotonic()
            try:
                if isinstance(merged, StepError):
                    raise merged
                with self._meter.under_way():
                    outputs = run_once(endpoint, merged, rows, may_spread)
            except StepError as error:
                steps = self._isolate(first, requests, rows, error)
            ended = time.monotonic()
        step_ended(ended - began)
        self._meter.stepped(rows, began, ended)
        if steps is not None:
            return steps
        self._learn_from(first, requests[0])
        return [Step(rows, split(endpoint, requests, outputs))]

    def _isolate(
        self, first: Job, requests: list[Tensors], rows: int, error: StepError
    ) -> list[Step]:
        halving = isolate(first.endpoint, requests, rows, first.group is not None, error)
        steps: list[Step] = []
        while True:
            with self._meter.under_way():  # Anew for each part, which is a step of its own.
                step = next(halving, None)
            if step is None:
                return steps
            steps.append(step)

    def _learn_from(self, job: Job, inputs: Tensors) -> None:
        endpoint = job.endpoint
        if endpoint.known_good is None:
            endpoint.known_good = merge(endpoint, [inputs])
        if not endpoint.merging.verdict.is_final and job.form.shapes is not None:
            padded = merge(endpoint, [inputs])
            with self._slots, self._meter.under_way():
                endpoint.merging.observe(padded)
