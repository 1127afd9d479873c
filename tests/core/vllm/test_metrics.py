import re
from pathlib import Path

import pytest

from baton_core.prometheus import total
from baton_core.vllm.metrics import Copies, Prefills, Sample, read_page, read_samples

PAGE = (Path(__file__).parents[3] / "benchmarks/router/metrics.txt").read_bytes()


def test_a_real_page_gives_every_figure():
    assert read_samples(PAGE) == {
        0: Sample(
            running=0,
            waiting=0,
            kv_usage=0,
            kv_capacity_tokens=8672,
            generated_tokens=96,
            computed_prompt_tokens=13,
            steps=96,
            token_gaps=91,
            token_gap_seconds=73.6679106319998,
            started_at=1798192657.29,
        )
    }
    assert total(PAGE, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer") == 780


def test_a_real_page_says_what_the_engine_has_pulled():
    copies = Copies(38_338_560, 0.44215000000000004, peer_tokens=780, loaded_tokens=780, expired_leases=0)
    assert read_page(PAGE).copies == {0: copies}


def test_ranks_are_kept_apart_and_what_is_missing_is_unknown():
    page = b"""vllm:num_requests_running{engine="1",model_name="a engine=\\"7\\" {}"} 4.0
vllm:num_requests_running{engine="0"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 9.0
vllm:kv_cache_usage_perc{engine="0"} NaN
vllm:cache_config_info{engine="0",kv_cache_size_tokens="None"} 1.0
"""
    assert read_samples(page) == {0: Sample(running=2), 1: Sample(running=4)}
    assert total(page, "vllm:num_requests_waiting") is None


def test_a_real_page_says_whether_the_engine_is_asleep_and_how_long_its_prefills_took():
    assert read_samples(PAGE.replace(b'sleep_state="awake"} 1.0', b'sleep_state="awake"} 0.0'))[0].asleep
    assert read_page(PAGE)[1] == {0: Prefills(5, 5, 4.770047249000299, 793, 889)}


@pytest.mark.parametrize("value", [b"NaN", b"+Inf", b"-1", b"1e300", b"9" * 5000, b"<b>many</b>"], ids=lambda v: v[:6])
def test_a_figure_that_no_engine_could_have_is_unknown(value):
    page = re.sub(rb"(?m)^([^#].*) \S+$", rb"\1 " + value, PAGE).replace(b'tokens="8672"', b'tokens="%b"' % value)
    assert read_samples(page + b'vllm:num_requests_waiting{engine="0"} 3') == {0: Sample(waiting=3)}
    assert read_page(page)[1] == {}


@pytest.mark.parametrize("ranks", [range(5000), ["9" * 5000], [-1]], ids=["thousands", "huge", "negative"])
def test_ranks_that_no_server_could_have_are_not_believed(ranks):
    assert read_samples("".join(f'vllm:num_requests_running{{engine="{rank}"}} 1\n' for rank in ranks).encode()) == {}
