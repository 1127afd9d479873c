"""A steady streaming load that checks every reply."""

import itertools
import json
import threading
import time
from dataclasses import dataclass

import httpx

from e2e.cluster.kube import wait_for

PROMPTS = [f"Story {number}. " + "Once upon a time there was a baton. " * 20 for number in range(5)]


@dataclass
class Reply:
    prompt: str
    version: str | None  # of the weights, in an updatable pool
    text: str
    prefill: str | None  # None when one engine served it whole
    decode: str | None
    began: float  # time.monotonic()
    ended: float


class SteadyLoad:
    """Keeps `streams` completions running inside a `with` block, which fails if any request did.

    Decoding is greedy, so each reply must equal the first one to the same prompt from the same weights.
    """

    def __init__(self, url, model, streams=3, max_tokens=40, key=None, prompts=PROMPTS):
        self.replies = []
        self.failures = []
        self._prompts = prompts
        self._request = {"model": model, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        # A connection per request: reusing one that a stopping router has just closed is the client's own race.
        limits = httpx.Limits(max_keepalive_connections=0)
        headers = {"x-api-key": key} if key else {}
        self._client = httpx.Client(base_url=url, headers=headers, timeout=90, limits=limits, trust_env=False)
        self._expected = {}
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._repeat, args=(index,)) for index in range(streams)]

    def __enter__(self):
        wait_for(self._can_serve, "the Service to reach a router that can serve")
        for thread in self._threads:
            thread.start()
        self.wait_for_replies(len(self._threads))
        return self

    def __exit__(self, error_type, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        self._client.close()
        assert error_type or not self.failures, f"{len(self.failures)} requests failed: {self.failures[:5]}"

    def wait_for_replies(self, count):
        """Waits for that many more replies, and returns them."""
        start = len(self.replies)
        wait_for(lambda: len(self.replies) >= start + count or self.failures, f"{count} more replies")
        return self.replies[start:]

    def _can_serve(self):
        try:
            return self._client.get("/is_ready", timeout=2).is_success
        except httpx.TransportError:
            return False

    def _repeat(self, first):
        for prompt in itertools.islice(itertools.cycle(self._prompts), first, None):
            try:
                reply = self._complete(prompt)
                expected = self._expected.setdefault((prompt, reply.version), reply.text)
                assert reply.text == expected, f"wrong text in {reply}"
                self.replies.append(reply)
            except Exception as error:
                self.failures.append(f"{time.strftime('%X')} {error!r}")
            if self._stop.wait(0.1):
                return

    def _complete(self, prompt):
        began = time.monotonic()
        response = self._client.post("/v1/completions", json={**self._request, "prompt": prompt})
        assert response.status_code == 200, f"{response.status_code} {response.text}"
        *events, last = (line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: "))
        chunks = [json.loads(event) for event in events]
        assert last == "[DONE]" and not any("error" in chunk for chunk in chunks), response.text[-400:]
        assert len({chunk["id"] for chunk in chunks}) == 1, "the reply's id changed"
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        assert choices[-1]["finish_reason"] == "length", choices[-1]
        text = "".join(choice["text"] for choice in choices)
        engines = response.headers.get("x-baton-prefill"), response.headers.get("x-baton-decode")
        return Reply(prompt, response.headers.get("x-baton-weights-version"), text, *engines, began, time.monotonic())
