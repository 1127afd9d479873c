from pathlib import Path

from baton_core.prometheus import total
from baton_core.vllm.metrics import Sample, read_samples

PAGE = (Path(__file__).parents[3] / "benchmarks/router/metrics.txt").read_bytes()


def test_a_real_page_gives_every_figure():
    assert read_samples(PAGE) == {0: Sample(0, 0, 0, 8672, 96, 13, 96, 91, 73.6679106319998, 1798192657.29)}
    assert total(PAGE, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer") == 780


def test_ranks_are_kept_apart_and_what_is_missing_is_unknown():
    page = b"""vllm:num_requests_running{engine="1",model_name="a engine=\\"7\\" {}"} 4.0
vllm:num_requests_running{engine="0"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 9.0
vllm:kv_cache_usage_perc{engine="0"} NaN
vllm:cache_config_info{engine="0",kv_cache_size_tokens="None"} 1.0
"""
    assert read_samples(page) == {0: Sample(running=2), 1: Sample(running=4)}
    assert total(page, "vllm:num_requests_waiting") is None
