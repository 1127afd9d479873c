"""Transcriptions, whose requests are forms."""

import json
import random

import httpx
import pytest
import xxhash

from baton_core.errors import InputError
from baton_core.vllm import handoff
from baton_core.vllm.request import COMPLETIONS
from baton_lab.engine.language import expected_reply
from baton_router.http.multipart import read_form
from baton_router.proxy.prompts import describe
from baton_router.routes.audio import AudioRequest
from tests.router.harness import Streamed, split_pool_of

PATH = "/v1/audio/transcriptions"


def audio_of(size):
    return random.Random(size).randbytes(size) + b"\r\n--\r\n\r\n"


def transcript_of(audio):
    return expected_reply(COMPLETIONS, {"prompt": xxhash.xxh3_64_hexdigest(audio), "max_tokens": 12}).text


def form_of(**fields):
    request = httpx.Request("POST", PATH, data=fields, files={"file": ('é "a".wav', b"RIFF")})
    return request.headers["content-type"].encode(), bytearray(request.read())


def texts_of(form):
    parts = read_form(form.content_type, bytearray(b"".join(form)))
    return [(part.name, str(part.content, "utf-8")) for part in parts]


@pytest.mark.parametrize("size", [100, 1_100_000], ids=["small", "large"])
async def test_audio_waits_its_turn_and_reaches_one_engine_byte_for_byte(size):
    audio = audio_of(size)
    async with split_pool_of() as pool:
        response = await pool.http.post(PATH, data={"model": "sim"}, files={"file": audio})
        assert response.json()["text"] == transcript_of(audio)
        assert pool.metric("fallbacks_total", reason="whole-api") == pool.metric("queue_seconds_count") == 1


async def test_a_transcript_is_streamed():
    audio = audio_of(100)
    async with split_pool_of() as pool:
        response = await pool.http.post(PATH, data={"stream": "true"}, files={"file": audio})
    reply = Streamed(response.status_code, response.headers)
    for line in response.text.splitlines():
        reply.add(line)
    assert "".join(event["choices"][0]["delta"]["content"] for event in reply.events) == transcript_of(audio)
    assert reply.done


async def test_an_engines_refusal_reaches_the_client():
    async with split_pool_of() as pool:
        response = await pool.http.post(PATH, data={"model": "other", "stream": "true"}, files={"file": b"RIFF"})
        assert response.status_code == 404
        assert "`other`" in response.json()["error"]["message"]


def test_every_part_is_kept_except_transfer_params():
    extra = json.dumps({"kv_transfer_params": "x", "kept": 1})
    fields = {"timestamp_granularities[]": ["word", "segment"], "kv_transfer_params": "x", "vllm_xargs": extra}
    request = AudioRequest.parse_form(*form_of(**fields))
    assert texts_of(request.encode(request.fields)) == [
        ("timestamp_granularities[]", "word"),
        ("timestamp_granularities[]", "segment"),
        ("vllm_xargs", '{"kept": 1}'),
        ("file", "RIFF"),
    ]


def test_a_trial_on_another_engine_has_no_options_that_need_a_stream():
    request = AudioRequest.parse_form(*form_of(stream="true", stream_include_usage="true"))
    assert texts_of(handoff.trial_step(request, None)) == [("stream", "False"), ("file", "RIFF")]


@pytest.mark.parametrize(
    ("content_type", "body", "cause"),
    [
        (b"application/json", b"{}", "must be multipart/form-data"),
        (b"multipart/form-data; boundary=x", b"--y--", "lacks the boundary"),
        (b"multipart/form-data; boundary=x", b"--x\r\n\r\nRIFF", "ends before its last boundary"),
        (b"multipart/form-data; boundary=x", b"--x\r\n\r\nRIFF\r\n--x--", "has no name"),
        (*form_of(word=["a"] * 200), "more than 100 parts"),
        (*form_of(stream="perhaps"), "stream"),
        (*form_of(vllm_xargs="[]"), "vllm_xargs must be a JSON object"),
    ],
    ids=range(7),
)
def test_a_bad_form_is_refused_with_its_cause(content_type, body, cause):
    with pytest.raises(InputError, match=cause):
        AudioRequest.parse_form(content_type, bytearray(body))


def form_with(parameters):
    body = b"--x y\r\nContent-Disposition: form-data; %b\r\nContent-Type: audio/wav\r\n\r\nRIFF\r\n--x y--"
    return b'Multipart/Form-Data; charset=utf-8; boundary="x y"', bytearray(body % parameters)


@pytest.mark.parametrize(
    ("parameters", "filename"),
    [
        ('name="file"; filename="é; name=a.wav"'.encode(), b"%C3%A9%3B%20name%3Da.wav"),
        (b"name=file; filename=a.wav; filename*=utf-8''a.wav", b"a.wav"),
        (b"NAME = file; filename*=idna''a.wav", b"a.wav"),
        (b"name=file; filename*=utf-7''%2B2AA-.wav", b".wav"),
        (b"name=file; filename=a.wav; other*0=a; other*=b", b"a.wav"),
    ],
)
def test_a_file_is_found_however_its_parameters_are_written(parameters, filename):
    request = AudioRequest.parse_form(*form_with(parameters))
    head, content, *_ = request.encode(request.fields)
    assert b' name="file"; filename="' in head
    assert (head.endswith(b'%b"\r\n\r\n' % filename), content) == (True, b"RIFF")


def test_a_damaged_form_is_read_or_refused_and_nothing_else():
    rng = random.Random(0)
    content_type, form = form_of(model="sim", stream="true", vllm_xargs="{}")
    boundary = content_type.partition(b"=")[2]
    refused = 0
    for _ in range(1000):
        texts = [bytearray(content_type.replace(boundary, b"x")), form.replace(boundary, b"x")]
        for text in rng.choices(texts, weights=[1, 9], k=2):
            at = rng.randrange(len(text))
            text[at : at + rng.randrange(3)] = rng.choice([b"", b"\xff", b'"', b"*", b"*0*=a''%ff;", b";", b"\r\n"])
        try:
            request = AudioRequest.parse_form(bytes(texts[0]), texts[1])
        except InputError:
            refused += 1
        else:
            assert describe(request).tokens > 0
            assert request.encode(request.fields)
    assert 0 < refused < 1000
