"""Sending a chunk's rows to the low-priority stream, and finding the bad ones among them."""

import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from tensorq_broker.wire.tensors import Array

from .._connection.session import Session
from .._connection.waiting import map_in_order
from .._errors import Cancelled, RequestFailed, WorkerLost
from .._result import Result
from .feeding import Rows, has_rows_axis
from .plan import Plan

_REQUEST_BYTES, _MAX_REQUEST_BYTES, _REQUEST_STEPS = 2**19, 2**23, 16
_IN_FLIGHT_SINGLE, _IN_FLIGHT_BYTES = 256, 2**24


class Answer(NamedTuple):
    places: Array
    result: Result


def score(session: Session, plan: Plan, groups: list[Rows], errors: dict[int, str]) -> list[Answer]:
    """A request that fails is halved and sent again, until the rows to blame stand alone."""
    answers = []
    while groups:
        sent: deque[Rows] = deque()
        row_bytes = max(_row_bytes(rows) for rows in groups)
        in_flight = max(4, min(_IN_FLIGHT_SINGLE, _IN_FLIGHT_BYTES // row_bytes))
        terms = session.terms(plan.signature_name, list(plan.signature.outputs), "low", None)
        requests = _requests(session, plan, groups, sent)
        groups = []
        for result in map_in_order(session, plan.model, requests, terms, in_flight, None, True):
            rows = sent.popleft()
            count = len(rows.places)
            if isinstance(result, Cancelled):
                raise result
            if not isinstance(result, RequestFailed):
                answers.append(Answer(rows.places, result))
            elif count == 1:
                errors[int(rows.places[0])] = str(result)
            else:
                # Halving a request that kills workers would kill some at every level.
                step = 1 if isinstance(result, WorkerLost) else (count + 1) // 2
                groups += [rows.cut(start, start + step) for start in range(0, count, step)]
    return answers


def _requests(
    session: Session, plan: Plan, groups: list[Rows], sent: deque[Rows]
) -> Iterator[dict[str, Array]]:
    specs, batch_rows, look_at = plan.signature.inputs, 0, 0.0
    for group in groups:
        start, row_bytes = 0, _row_bytes(group)
        while start < len(group.places):
            if time.monotonic() >= look_at:
                batch_rows, look_at = _batch_rows(session, plan), time.monotonic() + 0.5
            stop = start + _request_rows(batch_rows, row_bytes)
            sent.append(rows := group.cut(start, stop))
            yield {n: a if has_rows_axis(specs[n]) else a[0, ...] for n, a in rows.inputs.items()}
            start = stop


def _batch_rows(session: Session, plan: Plan) -> int:
    """The workers' batch size, or 0 unless they have all found the rows independent."""
    while not (workers := session.status(plan.model).workers):
        time.sleep(0.2)
    if all(plan.signature_name in worker.merging for worker in workers):
        return min(worker.max_batch_size for worker in workers)
    return 0


def _request_rows(batch_rows: int, row_bytes: int) -> int:
    if not batch_rows:
        return 1
    steps = max(1, min(_REQUEST_STEPS, _REQUEST_BYTES // (batch_rows * row_bytes)))
    return max(1, min(steps * batch_rows, _MAX_REQUEST_BYTES // row_bytes))


def _row_bytes(rows: Rows) -> int:
    size = sum(
        sum(map(len, a.flat)) if a.dtype.hasobject else a.nbytes for a in rows.inputs.values()
    )
    return max(1, size // len(rows.places))
