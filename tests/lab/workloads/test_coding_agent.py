import itertools
import statistics

import pytest

from baton_core.errors import InputError
from baton_lab.workloads import Workload, arrival_rate


def sessions(**fields):
    return Workload(preset="coding-agent", **fields).build()


def test_the_preset_has_the_real_sessions_shape():
    requests = sessions(concurrency=80)
    follow_ups = [request for request in requests if request.is_follow_up]
    assert statistics.median(request.input_tokens for request in requests) == pytest.approx(94_000, rel=0.15)
    assert statistics.median(request.output_tokens for request in requests) == pytest.approx(215, rel=0.1)
    assert statistics.median(request.at for request in follow_ups) == pytest.approx(10, rel=0.1)
    assert len(requests) / (len(requests) - len(follow_ups)) == pytest.approx(76, rel=0.2)
    rewritten = [request.parts[-1].id != requests[request.after].parts[-1].id for request in follow_ups]
    assert statistics.fmean(rewritten) == pytest.approx(0.021, rel=0.25)


def test_sessions_end_at_the_length_limit_and_are_not_cut_to_it():
    requests = sessions(max_length=30_000, output_tokens=1, concurrency=20)
    assert max(request.input_tokens for request in requests) < 29_999
    assert all(a.input_tokens < b.input_tokens for a, b in itertools.pairwise(requests) if b.is_follow_up)
    with pytest.raises(InputError, match="lower inputTokens"):
        sessions(max_length=4096)


def test_a_smaller_range_keeps_the_skew():
    answers = [request.output_tokens for request in sessions(output_tokens="1-1600")]
    assert statistics.median(answers) == pytest.approx(22, abs=3)
    assert 300 < max(answers) <= 1600


def test_the_rate_counts_every_turn():
    assert arrival_rate(sessions(rate=4, cv=0, requests=2000)) == pytest.approx(4)
