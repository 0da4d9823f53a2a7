import asyncio

import pytest
from opentelemetry import trace

import tensorq
from tensorq_broker.tracing import current_tracer
from tests.support.models import row, value
from tests.support.waiting import until


def test_a_trace_goes_from_the_call_through_the_wait_to_the_step(spans, client, serve):
    tracer, handles = trace.get_tracer("shop"), []
    for number in range(3):
        with tracer.start_as_current_span("order"):
            handles.append(client.submit("m", row(number), id=f"r{number}"))
    serve(batch_timeout=30, max_batch_size=3)
    assert [value(handle.result(60)) for handle in handles] == [1, 3, 5]

    (step,), calls = spans("step m"), spans("submit m")
    assert [link.context.span_id for link in step.links] == [c.context.span_id for c in calls]
    assert (step.attributes["tensorq.batch_rows"], step.attributes["tensorq.version"]) == (3, 1)
    traces = zip(spans("order"), calls, spans("wait m"), spans("run m"), handles, strict=True)
    for order, call, wait, run, handle in traces:
        assert {each.context.trace_id for each in (call, wait, run)} == {order.context.trace_id}
        assert call.parent.span_id == order.context.span_id
        assert wait.parent.span_id == run.parent.span_id == call.context.span_id
        assert [link.context.span_id for link in run.links] == [step.context.span_id]
        assert {each.attributes["tensorq.request.id"] for each in (call, wait)} == {handle.id}
        assert wait.end_time - wait.start_time == handle.result().info.queued_ms * 10**6
    assert len(spans("result m")) == 3


def test_every_kind_of_call_has_a_span_with_its_error(spans, server, namespace, client, serve):
    serve()

    async def main():
        async with tensorq.AsyncClient(server.url, namespace=namespace) as client:
            with trace.get_tracer("shop").start_as_current_span("order"):
                await client.predict("m", row(1))

    asyncio.run(main())
    with pytest.raises(tensorq.InvalidInput):
        client.predict("m", {"private": [1]})
    with pytest.raises(tensorq.WaitTimeout):
        client.predict("other", row(1), timeout=0)
    good, bad = spans("predict m")
    assert (good.parent.span_id, good.status.is_ok) == (spans("order")[0].context.span_id, True)
    assert (bad.attributes["error.type"], bad.status.is_ok) == ("InvalidInput", False)
    assert "private" not in bad.to_json()
    assert len(until(lambda: spans("predict other"))) == 1

    assert len(list(client.map("m", (row(n) for n in range(40))))) == 40
    waited = {span.parent.span_id for span in spans("wait m")}
    assert len({span.context.span_id for span in spans("map m")} & waited) == 40


def test_only_a_sampled_call_carries_its_context(spans, client, redis, key):
    unsampled = trace.NonRecordingSpan(trace.SpanContext(1, 1, is_remote=True))
    with trace.use_span(unsampled):
        client.submit("m", row(1))
    for _ in range(2):  # A retry is the same request, though it has another span.
        client.submit("m", row(1), id="a")
    carried = [fields.get(b"x-traceparent") for _, fields in redis.xrange(key("requests"))]
    context = spans("submit m")[0].context
    assert carried[0] is None
    assert carried[1].startswith(f"00-{context.trace_id:032x}-{context.span_id:016x}-".encode())
    assert len(carried) == 2


def test_a_malformed_context_is_ignored(spans, client, serve, redis, key):
    fields = {"id": "a", "inputs_json": "[[1]]", "x-traceparent": b"\xff" * 9999}
    redis.xadd(key("requests"), fields)
    serve()
    until(lambda: not client.status("m").backlog)
    assert value(client.attach("m", "a").result(60)) == 3
    assert spans("wait m") == spans("run m") == spans("step m") == []


def test_importing_the_api_sets_no_tracer_up():
    assert current_tracer() is None
