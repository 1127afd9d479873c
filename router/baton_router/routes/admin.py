"""The port for operators: metrics, the state of the engines, drains and explanations."""

import socket
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton_core.addresses import is_loopback
from baton_core.errors import InputError
from baton_core.pool.routing import RouterSettings
from baton_router.endpoints.endpoint import Endpoint, Rank
from baton_router.endpoints.registry import Endpoints
from baton_router.errors import HttpError, as_http_error
from baton_router.http.parser import body_size_error
from baton_router.proxy.prompts import session_name_of
from baton_router.proxy.protocol import Parse
from baton_router.routes.api import ClientApi
from baton_router.routes.keys import Keys
from baton_router.routes.self_report import SelfReport
from baton_router.routes.table import ROUTES, parse_any_api
from baton_router.routes.tenants.peers import USAGE
from baton_router.scheduling import Job, Scheduler
from baton_router.telemetry.metrics import Metrics


class Admin:
    def __init__(
        self,
        scheduler: Scheduler,
        endpoints: Endpoints,
        metrics: Metrics,
        keys: Keys,
        client_api: ClientApi,
        self_report: SelfReport,
        settings: Callable[[], RouterSettings],
        liveness_error: Callable[[], HttpError | None],
        shared_endpoint: Callable[[], dict[str, Any] | None],
    ) -> None:
        self._shared_endpoint = shared_endpoint
        self._has_been_ready = False
        self._scheduler = scheduler
        self._endpoints = endpoints
        self._metrics = metrics
        self._keys = keys
        self._client_api = client_api
        self._self_report = self_report
        self._settings = settings
        self._liveness_error = liveness_error

    def application(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/synced", self._synced),
            Route("/metrics", self._metrics_page),
            Route(USAGE, self._tenants),
            Route("/engines", self._engines),
            Route("/engines/{name}/drain", self._drain, methods=["POST", "DELETE"]),
            Route("/explain", self._explain, methods=["POST"]),
        ]
        return Starlette(routes=routes, exception_handlers={HttpError: _send_error, InputError: _send_error})

    async def _health(self, request: Request) -> Response:
        error = self._liveness_error()
        if error:
            raise error
        return JSONResponse(True)

    async def _synced(self, request: Request) -> Response:
        """A pod is ready without any engine, or it could neither answer 503 nor wake an idle pool.

        One that is also blind would never find an engine, so it leaves the requests to other routers.
        """
        is_stranded = self._endpoints.blind and not self._endpoints.can_serve()
        synced = self._endpoints.synced and not is_stranded and not self._client_api.server.stopping
        # A new router would take other pools' models for unknown. One that joins later gets no clients until it knows.
        shared = None if self._has_been_ready else self._shared_endpoint()
        if shared and not (shared["synced"] or self._endpoints.blind):
            synced = False
        self._has_been_ready |= synced
        return JSONResponse(synced, 200 if synced else 503)

    async def _metrics_page(self, request: Request) -> Response:
        return Response(self._metrics.page(), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _tenants(self, request: Request) -> Response:
        return Response(msgspec.json.encode(self._client_api.metering.limits.report()), media_type="application/json")

    async def _engines(self, request: Request) -> Response:
        own = await self._self_report.describe()
        settings = self._settings()
        objectives = {"ttft": settings.ttft, "tpot": settings.tpot}
        engines = self._describe(self._endpoints.ranks)
        state = {"queued": self._scheduler.queued, "objectives": objectives, "blind": self._endpoints.blind}
        own["endpoint"] = self._shared_endpoint()
        return JSONResponse({"engines": engines, **state, **own, "clients": _client_port(settings)})

    async def _drain(self, request: Request) -> Response:
        # A web page can post to loopback too, but a browser then sends Origin.
        if not (request.client and is_loopback(request.client.host)) or "origin" in request.headers:
            message = "Drain from the router's own machine. In a cluster, annotate the pod."
            raise HttpError(403, "loopback_only", message)
        name = request.path_params["name"]
        for rank in self._endpoints.ranks:
            endpoint = rank.endpoint
            if name in (rank.name, endpoint.info.name):
                endpoint.set_drained(request.method == "POST")
                return JSONResponse({"engines": self._describe(endpoint.ranks.values())})
        names = ", ".join(self._endpoints.by_name)
        raise HttpError(404, "unknown_engine", f"There is no such engine. The engines are {names}.")

    async def _explain(self, request: Request) -> Response:
        # What is cached says something of other clients' prompts.
        headers = dict(request.headers.raw)
        tenant = self._keys.check(headers)
        tenant_name = tenant.name if tenant else None
        parse = _parser_for(request.query_params.get("route"), headers)
        body = await _read_body(request)
        asked, prompt = await self._client_api.reader.read(parse, body, self._settings().aliases, tenant_name)
        job = Job(
            prompt.tokens,
            prompt.blocks,
            is_exact=prompt.is_exact,
            max_tokens=asked.max_tokens,
            whole_reason=asked.whole_reason,
            revision=self._endpoints.models.revision_for(asked.options.model),
            session_name=session_name_of(asked, headers, tenant_name),
            tenant=tenant,
        )
        return JSONResponse(self._scheduler.explain(job))

    def _describe(self, ranks: Iterable[Rank]) -> list[dict[str, Any]]:
        # Without handoffs, nothing would ever end a failure.
        hands_off = self._settings().disaggregate != "never"
        failing_peers = self._endpoints.transfers.failing_peers() if hands_off else {}
        return [_describe_rank(rank, failing_peers.get(rank, {})) for rank in ranks]


def _client_port(settings: RouterSettings) -> dict[str, Any]:
    return {
        "machine": socket.gethostname(),
        "port": settings.port,
        "tls": bool(settings.tls_cert_file),
        "wakes": bool(settings.wake_timeout),
    }


def _parser_for(path: str | None, headers: dict[bytes, bytes]) -> Parse:
    if path is None:
        return parse_any_api
    protocols = {name: route.protocol for name, route in ROUTES.items() if route.protocol}
    if path not in protocols:
        raise InputError(f"route must be one that is scheduled: {', '.join(protocols)}.")
    return protocols[path].parser(headers)


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        error = body_size_error(len(body))
        if error:
            raise error
    return body


async def _send_error(request: Request, cause: Exception) -> Response:
    error = as_http_error(cause)
    return Response(error.body, error.status, media_type="application/json")


def _describe_rank(rank: Rank, failing_peers: dict[str, str]) -> dict[str, Any]:
    return {
        "name": rank.name,
        "url": rank.endpoint.info.url,
        "role": rank.role,
        "revision": rank.revision,
        "rank": rank.index,
        "state": rank.endpoint.state,
        "problem": rank.endpoint.problem,
        "version": rank.endpoint.version.text,
        "version_warning": rank.endpoint.version.warning,
        "weights": _describe_weights(rank.endpoint),
        "running": rank.sample and rank.sample.running,
        "waiting": rank.sample and rank.sample.waiting,
        "kv_usage": rank.sample and rank.sample.kv_usage,
        "in_flight": rank.in_flight,
        "generation": rank.generation._asdict(),
        "check": rank.check._asdict() if rank.endpoint.info.check else None,
        "requests": {"served": rank.endpoint.served[rank.index], "failed": rank.endpoint.failed[rank.index]},
        "in_use_seconds": round(rank.endpoint.in_use_seconds, 3),
        "handoff": {"worked": rank.has_handed_off, "failing": failing_peers},
    }


def _describe_weights(endpoint: Endpoint) -> dict[str, Any]:
    assignment = endpoint.info.assignment
    return {
        "version": endpoint.weights_version,
        "serial": assignment and assignment.serial,
        "released": endpoint.is_withdrawn and endpoint.is_idle,
    }
