"""Canned replies, for the behaviour that needs no server."""

import json

import httpx

import baton


def completion(text):
    choice = {"index": 0, "text": text, "token_ids": [7], "finish_reason": "stop"}
    return httpx.Response(200, json={"choices": [choice], "usage": {"prompt_tokens": 2, "completion_tokens": 1}})


def refusal(status, message="no", **headers):
    return httpx.Response(status, json={"error": {"message": message}}, headers=headers)


def prompt_of(request):
    return json.loads(request.content)["prompt"]


def echo(request):
    return completion(str(prompt_of(request)))


def pool_of(handler, kind=baton.Pool, **settings):
    return kind("http://127.0.0.1:1", transport=httpx.MockTransport(handler), **settings)
