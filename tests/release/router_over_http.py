"""The routes, reply headers and metrics of a running router, as a client and Prometheus see them."""

import asyncio

from prometheus_client.parser import text_string_to_metric_families

from tests.router.harness import pool_of

PROMPT = {"model": "sim", "prompt": "Tell me a story.", "max_tokens": 4}
MESSAGES = {"model": "sim", "messages": [{"role": "user", "content": "Tell me a story."}], "max_tokens": 4}
CLIENT_ROUTES = [
    ("POST", "/v1/completions", PROMPT),
    ("POST", "/v1/chat/completions", MESSAGES),
    ("POST", "/v1/messages", MESSAGES),
    ("POST", "/v1/responses", {"model": "sim", "input": "Tell me a story.", "max_output_tokens": 40}),
    ("POST", "/v1/embeddings", {"model": "sim", "input": "Tell me a story."}),
    ("POST", "/generate", {"prompt": "Tell me a story.", "max_tokens": 4}),
    ("POST", "/generate_benchmark", {"prompt": "Tell me a story.", "max_tokens": 4}),
    ("POST", "/tokenize", {"prompt": "Tell me a story."}),
    ("POST", "/detokenize", {"tokens": [300]}),
    ("GET", "/v1/models", None),
    ("GET", "/version", None),
    ("GET", "/health", None),
    ("GET", "/is_ready", None),
]
ADMIN_ROUTES = [
    ("GET", "/health", None),
    ("GET", "/synced", None),
    ("GET", "/metrics", None),
    ("GET", "/engines", None),
    ("POST", "/explain", PROMPT),
    ("POST", "/engines/prefill-0/drain", None),
    ("DELETE", "/engines/prefill-0/drain", None),
]
FRAMING_HEADERS = {"connection", "content-length", "date", "server", "transfer-encoding"}


async def observe_router():
    parts = {}
    async with pool_of(disaggregate="always") as pool:
        for method, path, body in CLIENT_ROUTES:
            parts |= _reply(f"{method} {path}", await pool.http.request(method, path, json=body))
        stream = await pool.stream("/v1/completions", PROMPT)
        parts |= _head("a stream", stream.status, stream.headers)
        for method, path, body in ADMIN_ROUTES:
            parts |= _reply(f"admin {method} {path}", await pool.http.request(method, pool.admin_url + path, json=body))
        parts |= _metrics((await pool.http.get(f"{pool.admin_url}/metrics")).text)

        await pool.kill("prefill-0")
        await pool.kill("decode-0")
        while (await pool.http.get("/is_ready")).is_success:
            await asyncio.sleep(0.01)
        parts |= _reply("with no engine", await pool.http.post("/v1/completions", json=PROMPT))
    return parts


def _reply(name, response):
    parts = _head(name, response.status_code, response.headers)
    is_routers_own = name.startswith(("admin", "POST /generate", "with no engine"))
    if is_routers_own and parts[name]["type"] == "application/json":
        parts |= {path: {} for path in _keys(f"{name}: body", response.json())}
    return parts


def _head(name, status, headers):
    parts = {name: {"status": status, "type": headers["content-type"].partition(";")[0]}}
    return parts | {f"{name}: {header}": {} for header in sorted(headers.keys() - FRAMING_HEADERS - {"content-type"})}


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(path, item)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}/{key}"
            yield from _keys(f"{path}/{key}", inner)


def _metrics(page):
    parts = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            if not sample.name.endswith("_created"):
                parts[sample.name] = {"type": family.type}
                parts |= {f"{sample.name}/{label}": {} for label in sample.labels}
    return parts
