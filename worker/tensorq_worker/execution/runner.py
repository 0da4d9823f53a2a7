"""One batch's way through the worker: start, merge, step, split, settle."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from operator import attrgetter

from tensorq_broker.queue.consumer import Run
from tensorq_broker.queue.keys import Priority
from tensorq_broker.wire.tensors import Tensors

from ..admission.requests import Checked, singles_of
from ..batching.scheduler import Batch
from ..model.protocol import StepError
from ..model.rows import cut
from ..telemetry.meter import Meter
from .isolation import Step, isolate, merge, rejoin, run_once
from .leases import Leases
from .outcomes import outcomes_of

StepEnded = Callable[[float | None], None]
_priority_of = attrgetter("bundle.priority")


@dataclass
class _Progress:
    """A request that takes several steps, which may run on several threads."""

    rows_left: int
    run: Run | None = None  # Once it is started.
    is_over: bool = False  # It was refused, or a piece has failed.
    pieces: dict[int, Step] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Runner:
    def __init__(self, leases: Leases, meter: Meter, concurrency: int) -> None:
        self._leases = leases
        self._meter = meter
        self._slots = threading.Semaphore(concurrency) if concurrency > 1 else threading.Lock()
        self._one_at_a_time = threading.Lock()
        self._progress: dict[Checked, _Progress] = {}

    def run(self, batch: Batch, step_ended: StepEnded) -> None:
        """Calls `step_ended` once, as soon as the replicas are free again."""
        if batch.span is not None:
            self._run_piece(batch.jobs[0], batch.span, step_ended)
            return
        runs: dict[Priority, Run] = {}
        started: list[Checked] = []
        for priority, group in groupby(batch.jobs, _priority_of):
            jobs = list(group)
            bundles, version = [job.bundle for job in jobs], jobs[0].served.version
            runs[priority], refused = self._leases.start(bundles, version)
            if refused:
                jobs = [one for one in singles_of(jobs) if one.bundle.entry_ids[0] not in refused]
            started += jobs
        if started:
            self._run_started(started, runs, step_ended)
        else:
            step_ended(None)

    def run_suspect(self, job: Checked, run: Run, max_rows: int) -> None:
        """Run a request that is started already, in as many steps as it needs."""
        if job.group is None or job.rows <= max_rows:
            self._run_started([job], {job.bundle.priority: run}, lambda _: None)
            return
        self._progress[job] = _Progress(job.rows, run)
        for start in range(0, job.rows, max_rows):
            self._run_piece(job, (start, min(start + max_rows, job.rows)), lambda _: None)

    def _run_started(
        self, jobs: list[Checked], runs: dict[Priority, Run], step_ended: StepEnded
    ) -> None:
        steps = self._step(jobs, sum([job.rows for job in jobs]), step_ended)
        remaining = iter(jobs if len(steps) == 1 else singles_of(jobs))
        for step in steps:
            outcomes = outcomes_of(list(islice(remaining, step.requests)), step.result)
            for priority, group in groupby(outcomes, _priority_of):
                self._leases.settle(list(group), runs[priority]._replace(batch_rows=step.rows))

    def _run_piece(self, job: Checked, span: tuple[int, int], step_ended: StepEnded) -> None:
        rows = span[1] - span[0]
        progress = self._progress.setdefault(job, _Progress(job.rows))
        with progress.lock:
            if progress.run is None:
                progress.run, refused = self._leases.start([job.bundle], job.served.version)
                progress.is_over = bool(refused)
        if progress.is_over:
            step_ended(None)
        else:
            (step,) = self._step([replace(job, inputs=cut(job.inputs, *span))], rows, step_ended)
            progress.pieces[span[0]] = step
            progress.is_over |= isinstance(step.result, StepError)
        with progress.lock:
            progress.rows_left -= rows
            if progress.rows_left:
                return
        del self._progress[job]
        steps = [progress.pieces[start] for start in sorted(progress.pieces)]
        if steps and not job.served.merging.verdict.merges:
            job.group = None  # Its rows have turned out not to be independent.
            self._run_started([job], {job.bundle.priority: progress.run}, lambda _: None)
        elif steps:
            run = progress.run._replace(batch_rows=max(step.rows for step in steps))
            self._leases.settle(outcomes_of([job], rejoin([step.result for step in steps])), run)

    def _step(self, jobs: list[Checked], rows: int, step_ended: StepEnded) -> list[Step]:
        """One step for all the jobs; or, if that raises, steps that count single requests."""
        first = jobs[0]
        served, may_spread = first.served, first.group is not None
        merged: Tensors | StepError
        try:
            merged = merge(served, [job.inputs for job in jobs])
        except StepError as error:
            merged = error
        steps = None
        with self._one_at_a_time if served.writes_state else self._slots:
            began = time.monotonic()
            try:
                if isinstance(merged, StepError):
                    raise merged
                with self._meter.under_way:
                    outputs = run_once(served, merged, rows, may_spread)
            except StepError as error:
                steps = self._isolate(singles_of(jobs), rows, error)
            ended = time.monotonic()
        step_ended(ended - began)
        self._meter.stepped(rows, began, ended)
        if steps is not None:
            return steps
        self._learn_from(first)
        return [Step(len(jobs), rows, outputs)]

    def _isolate(self, singles: list[Checked], rows: int, error: StepError) -> list[Step]:
        first, requests = singles[0], [one.inputs for one in singles]
        halving = isolate(first.served, requests, rows, first.group is not None, error)
        steps: list[Step] = []
        while True:
            with self._meter.under_way:  # Anew for each part, which is a step of its own.
                step = next(halving, None)
            if step is None:
                return steps
            steps.append(step)

    def _learn_from(self, job: Checked) -> None:
        served = job.served
        if served.known_good is None:
            served.known_good = _first_request(job)
        if not served.merging.verdict.is_final and job.form.shapes is not None:
            padded = _first_request(job)
            with self._slots, self._meter.under_way:
                served.merging.observe(padded)


def _first_request(job: Checked) -> Tensors:
    return merge(job.served, [job.part(0, 1).inputs])
