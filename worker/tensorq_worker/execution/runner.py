"""One batch's way through the worker: start, merge, step, split, settle."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from operator import attrgetter

from tensorq_broker.queue.consumer import Attempt
from tensorq_broker.queue.keys import Priority
from tensorq_broker.wire.tensors import Tensors

from ..admission.requests import Checked, singles_of
from ..batching.scheduler import Batch
from ..model.protocol import StepError
from ..model.rows import cut
from ..telemetry.meter import Meter
from .attempts import Attempts
from .isolation import isolate, rejoin
from .outcomes import outcomes_of
from .step import StepResult, merge, run_once

StepEnded = Callable[[float | None], None]
_priority_of = attrgetter("bundle.priority")


@dataclass
class _Progress:
    """A request that takes several steps, which may run on several threads."""

    rows_left: int
    run: Attempt | None = None  # Once it is started.
    is_over: bool = False  # It was refused, or a piece has failed.
    pieces: dict[int, StepResult] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Runner:
    def __init__(self, attempts: Attempts, meter: Meter, concurrency: int) -> None:
        self._attempts = attempts
        self._meter = meter
        self._slots = threading.Semaphore(concurrency) if concurrency > 1 else threading.Lock()
        self._one_at_a_time = threading.Lock()
        self._progress: dict[Checked, _Progress] = {}

    def run(self, batch: Batch, step_ended: StepEnded) -> None:
        """Calls `step_ended` once, as soon as the replicas are free again."""
        if batch.span is not None:
            self._run_piece(batch.requests[0], batch.span, step_ended)
            return
        runs: dict[Priority, Attempt] = {}
        started: list[Checked] = []
        for priority, group in groupby(batch.requests, _priority_of):
            requests = list(group)
            bundles, version = [request.bundle for request in requests], requests[0].served.version
            runs[priority], refused = self._attempts.start(bundles, version)
            if refused:
                requests = [
                    one for one in singles_of(requests) if one.bundle.entry_ids[0] not in refused
                ]
            started += requests
        if started:
            self._run_started(started, runs, step_ended)
        else:
            step_ended(None)

    def run_suspect(self, request: Checked, run: Attempt, max_rows: int) -> None:
        """Run a request that is started already, in as many steps as it needs."""
        if request.group is None or request.rows <= max_rows:
            self._run_started([request], {request.bundle.priority: run}, lambda _: None)
            return
        self._progress[request] = _Progress(request.rows, run)
        for start in range(0, request.rows, max_rows):
            self._run_piece(request, (start, min(start + max_rows, request.rows)), lambda _: None)

    def _run_started(
        self, requests: list[Checked], runs: dict[Priority, Attempt], step_ended: StepEnded
    ) -> None:
        steps = self._step(requests, sum([request.rows for request in requests]), step_ended)
        remaining = iter(requests if len(steps) == 1 else singles_of(requests))
        for step in steps:
            outcomes = outcomes_of(list(islice(remaining, step.requests)), step.result)
            for priority, group in groupby(outcomes, _priority_of):
                self._attempts.settle(list(group), runs[priority]._replace(batch_rows=step.rows))

    def _run_piece(self, request: Checked, span: tuple[int, int], step_ended: StepEnded) -> None:
        rows = span[1] - span[0]
        progress = self._progress.setdefault(request, _Progress(request.rows))
        with progress.lock:
            if progress.run is None:
                progress.run, refused = self._attempts.start(
                    [request.bundle], request.served.version
                )
                progress.is_over = bool(refused)
        if progress.is_over:
            step_ended(None)
        else:
            (step,) = self._step(
                [replace(request, inputs=cut(request.inputs, *span))], rows, step_ended
            )
            progress.pieces[span[0]] = step
            progress.is_over |= isinstance(step.result, StepError)
        with progress.lock:
            progress.rows_left -= rows
            if progress.rows_left:
                return
        del self._progress[request]
        steps = [progress.pieces[start] for start in sorted(progress.pieces)]
        if steps and not request.served.merging.verdict.merges:
            request.group = None  # Its rows have turned out not to be independent.
            self._run_started([request], {request.bundle.priority: progress.run}, lambda _: None)
        elif steps:
            run = progress.run._replace(batch_rows=max(step.rows for step in steps))
            self._attempts.settle(
                outcomes_of([request], rejoin([step.result for step in steps])), run
            )

    def _step(self, requests: list[Checked], rows: int, step_ended: StepEnded) -> list[StepResult]:
        """One step for all the requests; or, if that raises, steps that count single requests."""
        first = requests[0]
        served, may_spread = first.served, first.group is not None
        merged: Tensors | StepError
        try:
            merged = merge(served, [request.inputs for request in requests])
        except StepError as error:
            merged = error
        steps = None
        with self._one_at_a_time if served.writes_state else self._slots:
            began = time.monotonic()
            try:
                if isinstance(merged, StepError):
                    raise merged
                with self._meter.timer:
                    outputs = run_once(served, merged, rows, may_spread)
            except StepError as error:
                steps = self._isolate(singles_of(requests), rows, error)
            ended = time.monotonic()
        step_ended(ended - began)
        self._meter.stepped(rows, began, ended)
        if steps is not None:
            return steps
        self._learn_from(first)
        return [StepResult(len(requests), rows, outputs)]

    def _isolate(self, singles: list[Checked], rows: int, error: StepError) -> list[StepResult]:
        first, requests = singles[0], [one.inputs for one in singles]
        halving = isolate(first.served, requests, rows, first.group is not None, error)
        steps: list[StepResult] = []
        while True:
            with self._meter.timer:  # Anew for each part, which is a step of its own.
                step = next(halving, None)
            if step is None:
                return steps
            steps.append(step)

    def _learn_from(self, request: Checked) -> None:
        served = request.served
        if served.known_good is None:
            served.known_good = _first_request(request)
        if not served.merging.verdict.is_final and request.form.shapes is not None:
            padded = _first_request(request)
            with self._slots, self._meter.timer:
                served.merging.observe(padded)


def _first_request(request: Checked) -> Tensors:
    return merge(request.served, [request.part(0, 1).inputs])
