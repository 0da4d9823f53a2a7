"""A span for each call, if the process has set OpenTelemetry up. Until then it is not imported."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

StartSpan = Callable[[str, Mapping[str, str]], AbstractContextManager[object]]

_NO_SPAN = nullcontext()


def is_set_up() -> bool:
    api = sys.modules.get("opentelemetry.trace")
    return api is not None and not isinstance(api.get_tracer_provider(), api.ProxyTracerProvider)


def span_starter() -> StartSpan:
    """The span continues the trace that a call's headers name, and the SDK's continues it."""
    if not is_set_up():
        return lambda name, headers: _NO_SPAN

    from opentelemetry import propagate, trace

    tracer = trace.get_tracer("tensorq.gateway")
    return lambda name, headers: tracer.start_as_current_span(
        name, propagate.extract(headers), trace.SpanKind.SERVER
    )
