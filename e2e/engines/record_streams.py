"""Records tests/router/streams/recorded/ straight from a real engine: `.venv/bin/python -m e2e.engines.record_streams`.

NAME.json is a request's body, and NAME.sse the exact bytes of its reply.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import httpx

from e2e.engines.scripted_pool import hermes_call, scripted_pool

HERE = Path(__file__).parent
RECORDED = HERE.parents[1] / "tests/router/streams/recorded"

QUESTION = "Is it colder in Oslo or in Zürich?"
MESSAGES = [{"role": "user", "content": QUESTION}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": SCHEMA}
TWO_CALLS = (
    "<think>I need both cities.</think>Checking 🦜 if Oslo < Zürich."
    + hermes_call("weather", city="Oslo")
    + hermes_call("weather", city="Zürich")
)
CUSTOM_CALLS = (
    "<think>Note it, then ask.</think>On it."
    + hermes_call("note", input='Oslo "or"\nZürich')
    + hermes_call("forecast__weather", city="Oslo")
)

CHAT = {
    "messages": MESSAGES,
    "tools": [{"type": "function", "function": WEATHER}],
    "max_tokens": 200,
    "return_token_ids": True,
    "stream_options": {"include_usage": True},
}
ANTHROPIC = {
    "messages": MESSAGES,
    "tools": [{"name": "weather", "description": WEATHER["description"], "input_schema": SCHEMA}],
    "max_tokens": 200,
}
RESPONSES = {"input": QUESTION, "tools": [{"type": "function", **WEATHER}], "max_output_tokens": 200}
CUSTOM_TOOLS = [
    {"type": "custom", "name": "note", "description": "Writes a note."},
    {"type": "namespace", "name": "forecast", "description": "Forecasts.", "tools": RESPONSES["tools"]},
]
STREAMS = {
    "chat": ("/v1/chat/completions", CHAT, TWO_CALLS),
    "messages": ("/v1/messages", ANTHROPIC, TWO_CALLS),
    "responses": ("/v1/responses", RESPONSES, TWO_CALLS),
    "responses-custom": ("/v1/responses", RESPONSES | {"tools": CUSTOM_TOOLS}, CUSTOM_CALLS),
}


def record(pool):
    pool.slow(0.05)  # or the server would merge tokens into one chunk whenever it fell behind
    for name, (path, fields, reply) in STREAMS.items():
        pool.say(reply)
        body = {"model": pool.model, "stream": True, **fields}
        response = httpx.post(pool.engines["decode-0"].url + path, json=body, timeout=60, trust_env=False)
        response.raise_for_status()
        (RECORDED / f"{name}.json").write_text(json.dumps(body, indent=2, ensure_ascii=False) + "\n")
        (RECORDED / f"{name}.sse").write_bytes(response.content)


def main():
    vllm = Path(subprocess.check_output([HERE / "install.sh"], text=True).strip())
    parsers = {"tool_parser": "hermes", "reasoning_parser": "qwen3"}
    with (
        tempfile.TemporaryDirectory() as directory,
        scripted_pool(vllm, Path(directory), prefill=0, decode=1, **parsers) as pool,
    ):
        record(pool)


if __name__ == "__main__":
    main()
