"""The router's metrics, its request log and its traces."""

import sys
import time
from collections import Counter as Tally
from collections.abc import Iterator

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton_core.demand import FIGURES
from baton_core.pool.names import ROLES
from baton_core.pool.routing import RouterSettings
from baton_router.endpoints.registry import Endpoints
from baton_router.scheduling import Scheduler
from baton_router.telemetry.record import RequestRecord

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 30, 60, 300)
_TOKEN_SECONDS = (0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.065, 0.08, 0.1, 0.15, 0.25, 0.5, 1)


class Telemetry(Collector):
    def __init__(self, scheduler: Scheduler, fleet: Endpoints, settings: RouterSettings) -> None:
        self.settings = settings
        self._scheduler, self._fleet = scheduler, fleet
        registry = self._registry = CollectorRegistry()
        self._requests: Tally[tuple[str, str]] = Tally()
        self._handoffs = 0
        self._fallbacks = Counter(
            "baton_fallbacks", "Requests served whole by one engine.", ["reason"], registry=registry
        )
        self._failovers = Counter(
            "baton_failovers", "Failed attempts that were tried again.", ["cause"], registry=registry
        )
        self._migrations = Counter("baton_migrations", "Replies moved off a live engine.", ["cause"], registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"baton_{name}_seconds", text, buckets=buckets, registry=registry)

        self._queue = histogram("queue", "Time from a request's arrival until it has its engines.")
        self._prefill = histogram("prefill", "Time that the prefill step takes.")
        self._ttft = histogram("ttft", "Time to the first token of a streamed reply.")
        self._tpot = histogram("tpot", "Mean time per later token of a streamed reply.", _TOKEN_SECONDS)
        # A series that first appears at 1 shows no rate, so the ones that alerts watch start at 0.
        self._fallbacks.labels("transfer-failed")
        self._failovers.labels("crash")
        self._migrations.labels("drain")
        registry.register(self)
        ProcessCollector(registry=registry)
        self._tracer = None
        if settings.otlp_endpoint:
            from baton_router.telemetry.tracing import Tracer

            self._tracer = Tracer(settings.otlp_endpoint)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()

    def count_handoff(self) -> None:
        self._handoffs += 1

    def count_fallback(self, reason: str | None) -> None:
        if reason != "no-generation":
            self._fallbacks.labels(reason).inc()

    def count_failover(self, cause: str) -> None:
        self._failovers.labels(cause).inc()

    def count_migration(self, cause: str) -> None:
        self._migrations.labels(cause).inc()

    def record(self, trip: RequestRecord) -> None:
        """A request has ended."""
        ended_at = trip.ended_at = time.monotonic()
        self._requests[trip.route, trip.outcome] += 1
        queue = prefill = ttft = tpot = None
        if trip.placed_at:
            self._queue.observe(queue := trip.placed_at - trip.arrived_at)
            if trip.prefilled_at:
                self._prefill.observe(prefill := trip.prefilled_at - trip.placed_at)
        if trip.first_token_at:
            self._ttft.observe(ttft := trip.first_token_at - trip.arrived_at)
            if (later := (trip.output_tokens or 0) - 1) > 0:
                self._tpot.observe(tpot := (ended_at - trip.first_token_at) / later)
        if self._tracer:
            self._tracer.record(trip)
        if self.settings.request_log:
            _write_line(trip, queue, prefill, ttft, tpot, ended_at - trip.arrived_at)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("baton_requests", "Requests that have ended.", labels=["route", "outcome"])
        for labels, count in self._requests.items():
            requests.add_metric(labels, count)
        yield requests
        yield CounterMetricFamily("baton_handoffs", "KV caches that a decode engine has pulled.", self._handoffs)
        yield GaugeMetricFamily("baton_queued_requests", "Requests waiting in the router.", self._scheduler.queued)
        states = Tally({(role, "ready"): 0 for role in ROLES})
        in_flight = GaugeMetricFamily("baton_engine_in_flight", "This router's requests.", labels=["engine", "role"])
        for member in self._fleet.members.values():
            for rank in member.ranks.values():
                states[rank.role, member.state] += 1
                in_flight.add_metric([rank.name, rank.role], rank.in_flight)
        yield in_flight
        engines = GaugeMetricFamily("baton_engines", "Engines that the router knows.", labels=["role", "state"])
        for labels, count in states.items():
            engines.add_metric(labels, count)
        yield engines
        demand = self._scheduler.demand()
        for figure in FIGURES:
            family = CounterMetricFamily if figure.kind == "counter" else GaugeMetricFamily
            yield family(figure.name, figure.help, getattr(demand, figure.field))


def _write_line(trip: RequestRecord, *seconds: float | None) -> None:
    queue, prefill, ttft, tpot, total = (value and round(value, 4) for value in seconds)
    line = {
        "time": round(time.time(), 3),
        "level": "info",
        "message": "request",
        "id": trip.id,
        "route": trip.route,
        "model": trip.model,
        "status": trip.status,
        "outcome": trip.outcome,
        "error": trip.error,
        "prefill": trip.prefill,
        "decode": trip.decode,
        "fallback": trip.fallback,
        "failovers": trip.failovers,
        "migrations": trip.migrations,
        "prompt_tokens": trip.prompt_tokens,
        "cached_tokens": trip.cached_tokens,
        "output_tokens": trip.output_tokens,
        "queue_seconds": queue,
        "prefill_seconds": prefill,
        "ttft_seconds": ttft,
        "tpot_seconds": tpot,
        "total_seconds": total,
    }
    sys.stderr.write(msgspec.json.encode(line).decode() + "\n")
