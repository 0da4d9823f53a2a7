"""Spans for the requests whose callers trace them. Each is written once it is over."""

import time
from collections.abc import Iterable

from tensorq_broker.queue.bundles import Bundle
from tensorq_broker.queue.entries import arrival_ms
from tensorq_broker.tracing import current_tracer, sampled_context


def trace_waits(model: str, bundles: Iterable[Bundle], started_at: int) -> None:
    """From arrival to start. Both are on Redis's clock, so only the length is taken from them."""
    if not (tracer := current_tracer()):
        return
    now = time.time_ns()
    for bundle in bundles:
        if (parent := sampled_context(bundle.options.traceparent)) is None:
            continue
        for entry, request_id in zip(bundle.entry_ids, bundle.request_ids, strict=True):
            began = now - max(0, started_at - arrival_ms(entry)) * 10**6
            attributes = {"tensorq.model": model, "tensorq.request.id": request_id}
            tracer.start_span(f"wait {model}", parent, attributes=attributes, start_time=began).end(
                now
            )


def trace_step(
    model: str, version: int, bundles: Iterable[Bundle], rows: int, began: float, ended: float
) -> None:
    """A step serves many traces. So it has one of its own, and links lead both ways.

    Times are on the monotonic clock.
    """
    if not (tracer := current_tracer()):
        return
    from opentelemetry.context import Context
    from opentelemetry.trace import Link, SpanKind, get_current_span

    parents = [found for each in bundles if (found := sampled_context(each.options.traceparent))]
    if not parents:
        return
    links = [Link(get_current_span(parent).get_span_context()) for parent in parents]
    offset = time.time() - time.monotonic()
    start, end = round((began + offset) * 1e9), round((ended + offset) * 1e9)
    attributes: dict[str, str | int] = {
        "tensorq.model": model,
        "tensorq.version": version,
        "tensorq.batch_rows": rows,
    }
    step = tracer.start_span(
        f"step {model}", Context(), SpanKind.INTERNAL, attributes, links, start
    )
    back = [Link(step.get_span_context())]
    for parent in parents:
        tracer.start_span(f"run {model}", parent, SpanKind.CONSUMER, attributes, back, start).end(
            end
        )
    step.end(end)
