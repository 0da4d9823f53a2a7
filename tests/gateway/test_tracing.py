import tritonclient.grpc

from tests.support.models import row
from tests.support.waiting import until

from .support import triton_inputs


def test_a_callers_trace_continues_into_the_sdk(spans, start, serve):
    serve()
    gateway = start()
    first, second = ({"traceparent": f"00-{trace:032x}-{7:016x}-01"} for trace in (1, 2))
    gateway.predict(1, headers=first)
    inputs = triton_inputs(tritonclient.grpc, x=row(2))
    gateway.triton(tritonclient.grpc).infer("m", inputs, headers=second)
    until(lambda: len(spans("predict m")) == 2)
    for trace, name in ((1, "POST"), (2, "inference.GRPCInferenceService/ModelInfer")):
        (in_gateway,) = spans(name)
        (in_sdk,) = [span for span in spans("predict m") if span.context.trace_id == trace]
        assert (in_gateway.context.trace_id, in_gateway.parent.span_id) == (trace, 7)
        assert in_sdk.parent.span_id == in_gateway.context.span_id
