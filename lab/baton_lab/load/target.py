"""An endpoint under load, and what is sent to it."""

import re
import ssl
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx
import msgspec

from baton_core.addresses import is_http_url
from baton_core.errors import BatonError, InputError
from baton_lab.workloads import Request, messages, prompt

Api = Literal["completions", "chat"]

_ROUTES: dict[Api, str] = {"completions": "completions", "chat": "chat/completions"}
_MESSAGE_CHARACTERS = 200
_LOOKUP_SECONDS = 30
TIMEOUT_SECONDS = 600.0


@dataclass(frozen=True)
class Target:
    url: str
    """The server's root, or its OpenAI base URL, which ends in a version such as /v1."""
    model: str = ""
    api: Api = "completions"
    stream: bool = True
    extra: dict[str, Any] = field(default_factory=dict)
    """Fields to add to each request. None removes one."""
    timeout_seconds: float = TIMEOUT_SECONDS
    api_key: str | None = field(default=None, repr=False)
    verify_tls: bool = True

    def __post_init__(self) -> None:
        if re.search(r"[@?]", self.url):
            raise InputError("a URL may not hold a password or a query; give the API key in the environment")
        if not is_http_url(self.url):
            raise InputError(f"{self.url!r} is not a URL like http://localhost:8000")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise InputError("the API key holds a line break or another character that a header cannot carry")

    @property
    def base_url(self) -> str:
        url = re.sub(r"(/chat)?/completions$", "", self.url.rstrip("/"))
        return url if re.search(r"/v\d", urlsplit(url).path) else f"{url}/v1"

    @property
    def request_url(self) -> str:
        return f"{self.base_url}/{_ROUTES[self.api]}"

    @property
    def headers(self) -> dict[str, str]:
        # A proxy that compresses a stream holds its tokens back.
        headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if self.api_key:
            headers["authorization"] = f"Bearer {self.api_key}"
        return headers

    def client(self, timeout_seconds: float) -> httpx.AsyncClient:
        """For all but the load itself. Like the load, it trusts the system's certificates and uses no proxy."""
        return httpx.AsyncClient(
            headers=self.headers,
            timeout=timeout_seconds,
            verify=ssl.create_default_context() if self.verify_tls else False,
            trust_env=False,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def body(self, request: Request, salt: str) -> bytes:
        body: dict[str, Any] = {"model": self.model, "max_tokens": request.output_tokens, "ignore_eos": True}
        if self.api == "chat":
            body["messages"] = [message._asdict() for message in messages(request, salt)]
        else:
            body["prompt"] = prompt(request, salt)
        if self.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= self.extra
        return msgspec.json.encode({name: value for name, value in body.items() if value is not None})

    def quote(self, message: str) -> str:
        """What a server said, as one short, printable line that does not repeat the key."""
        if self.api_key:
            message = message.replace(self.api_key, "[API key]")
        line = " ".join(message.split())[:_MESSAGE_CHARACTERS]
        return "".join(character if character.isprintable() else "?" for character in line)


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


async def served_model(target: Target, key_variable: str = "BATON_API_KEY") -> str:
    """The first model that the endpoint lists. `key_variable` is where a user who is refused should put the key."""
    url = f"{target.base_url}/models"
    try:
        async with target.client(_LOOKUP_SECONDS) as client:
            response = await client.get(url)
    except httpx.TimeoutException:
        raise BatonError(f"cannot reach {url}: no answer in {_LOOKUP_SECONDS} s") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BatonError(f"cannot reach {url}: {target.quote(str(error)) or type(error).__name__}") from None
    status = response.status_code
    if status in (401, 403):
        raise BatonError(f"{url} answered {status}: it needs a valid key in {key_variable}")
    try:
        return msgspec.json.decode(response.content, type=_Models).data[0].id
    except (msgspec.DecodeError, IndexError):
        raise BatonError(f"{url} answered {status} and listed no model; name one with --model") from None
