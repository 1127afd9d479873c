"""OpenTelemetry spans. They are made from a request's recorded times once it has ended, off the token path."""

import time

from baton_core.errors import BatonError
from baton_router.telemetry.record import RequestRecord

try:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise BatonError("otlpEndpoint needs OpenTelemetry: install Baton with its `tracing` extra") from None

_PATH = "/v1/traces"


class Tracer:
    def __init__(self, endpoint: str) -> None:
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix(_PATH) + _PATH)
        self._provider = TracerProvider(resource=Resource.create({"service.name": "baton-router"}))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("baton")

    def record(self, trip: RequestRecord) -> None:
        now_ns, now = time.time_ns(), time.monotonic()

        def at(moment: float | None) -> int:
            return now_ns - round((now - (moment or now)) * 1e9)

        client = TraceContextTextMapPropagator().extract({"traceparent": trip.traceparent or ""})
        attributes: dict[str, str | int | None] = {
            "baton.request_id": trip.id,
            "baton.outcome": trip.outcome,
            "baton.fallback": trip.fallback,
            "baton.failovers": trip.failovers,
            "baton.migrations": trip.migrations,
            "http.response.status_code": trip.status,
            "gen_ai.request.model": trip.model,
            "gen_ai.usage.input_tokens": trip.prompt_tokens,
            "gen_ai.usage.output_tokens": trip.output_tokens,
        }
        known = {name: value for name, value in attributes.items() if value is not None}
        root = self._tracer.start_span(trip.route, client, trace.SpanKind.SERVER, known, start_time=at(trip.arrived_at))
        if trip.outcome == "error":
            root.set_status(trace.StatusCode.ERROR, trip.error)
        steps = [
            ("queue", trip.arrived_at, trip.placed_at, None),
            ("prefill", trip.prefill and trip.placed_at, trip.prefilled_at, trip.prefill),
            ("decode", trip.prefilled_at if trip.prefill else trip.placed_at, trip.ended_at, trip.decode),
        ]
        for name, start, end, engine in steps:
            if isinstance(start, float):
                parent, labels = trace.set_span_in_context(root), {"baton.engine": engine} if engine else {}
                self._tracer.start_span(name, parent, attributes=labels, start_time=at(start)).end(at(end))
        root.end(at(trip.ended_at))

    def close(self) -> None:
        self._provider.shutdown()
