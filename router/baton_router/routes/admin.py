"""The port for operators: metrics, the state of the engines, drains and explanations."""

from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton_core.addresses import is_loopback
from baton_core.errors import InputError
from baton_core.vllm.request import read_request
from baton_router.endpoints.endpoint import Rank
from baton_router.errors import HttpError, as_http_error
from baton_router.http.parser import body_problem
from baton_router.proxy.prompts import describe
from baton_router.proxy.queue import Dispatcher
from baton_router.routes.api import Front
from baton_router.scheduling import Job


class _Admin:
    def __init__(self, dispatcher: Dispatcher, front: Front) -> None:
        self._dispatcher, self._front = dispatcher, front

    async def health(self, request: Request) -> Response:
        return JSONResponse(True)

    async def synced(self, request: Request) -> Response:
        """A pod is ready without any engine, or it could neither answer 503 nor wake an idle pool."""
        synced = self._dispatcher.fleet.synced and not self._front.listener.stopping
        return JSONResponse(synced, 200 if synced else 503)

    async def metrics(self, request: Request) -> Response:
        return Response(self._dispatcher.telemetry.page(), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    async def engines(self, request: Request) -> Response:
        dispatcher = self._dispatcher
        ranks = [rank for member in dispatcher.fleet.members.values() for rank in member.ranks.values()]
        return JSONResponse(
            {
                "engines": [_describe(rank) for rank in ranks],
                "queued": dispatcher.scheduler.queued,
                "objectives": {"ttft": dispatcher.settings.ttft, "tpot": dispatcher.settings.tpot},
            }
        )

    async def drain(self, request: Request) -> Response:
        # A web page can post to loopback too, but a browser then sends Origin.
        if not (request.client and is_loopback(request.client.host)) or "origin" in request.headers:
            raise HttpError(
                403, "loopback_only", "Drain from the router's own machine. In a cluster, annotate the pod."
            )
        name, members = request.path_params["name"], self._dispatcher.fleet.members
        for member in members.values():
            if name in (member.server.name, *(rank.name for rank in member.ranks.values())):
                member.set_drained(request.method == "POST")
                return JSONResponse({"engines": [_describe(rank) for rank in member.ranks.values()]})
        raise HttpError(404, "unknown_engine", f"There is no such engine. The engines are {', '.join(members)}.")

    async def explain(self, request: Request) -> Response:
        # What is cached says something of other clients' prompts.
        self._front.keys.check(dict(request.headers.raw))
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if problem := body_problem(len(body)):
                raise problem
        asked = read_request(None, bytes(body))
        prompt = describe(asked)
        job = Job(prompt.tokens, blocks=prompt.blocks, max_tokens=asked.max_tokens, whole=asked.whole)
        return JSONResponse(self._dispatcher.scheduler.explain(job))


def admin_app(dispatcher: Dispatcher, front: Front) -> Starlette:
    admin = _Admin(dispatcher, front)
    routes = [
        Route("/health", admin.health),
        Route("/synced", admin.synced),
        Route("/metrics", admin.metrics),
        Route("/engines", admin.engines),
        Route("/engines/{name}/drain", admin.drain, methods=["POST", "DELETE"]),
        Route("/explain", admin.explain, methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={HttpError: _refuse, InputError: _refuse})


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = as_http_error(error)
    return Response(refusal.body, refusal.status, media_type="application/json")


def _describe(rank: Rank) -> dict[str, Any]:
    member, sample = rank.member, rank.sample
    return {
        "name": rank.name,
        "url": member.server.url,
        "role": rank.role,
        "revision": rank.revision,
        "rank": rank.index,
        "state": member.state,
        "problem": member.problem,
        "running": sample and sample.running,
        "waiting": sample and sample.waiting,
        "kv_usage": sample and sample.kv_usage,
        "in_flight": rank.in_flight,
    }
