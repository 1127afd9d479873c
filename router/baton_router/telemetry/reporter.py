"""Reports each request that has ended: in the metrics, the log and a trace."""

import time

from baton_router.telemetry.logs import log_request
from baton_router.telemetry.metrics import Metrics
from baton_router.telemetry.record import RequestRecord


class Reporter:
    def __init__(self, metrics: Metrics, otlp_endpoint: str | None) -> None:
        self.logs_requests = True
        self._metrics = metrics
        self._tracer = None
        if otlp_endpoint:
            from baton_router.telemetry.tracing import Tracer

            self._tracer = Tracer(otlp_endpoint)

    def report(self, record: RequestRecord) -> None:
        record.ended_at = time.monotonic()
        self._metrics.count_request(record)
        if self._tracer:
            self._tracer.record(record)
        if self.logs_requests:
            log_request(record)

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()
