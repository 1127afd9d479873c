import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_lab.engine.model import EngineModel
from baton_lab.engine.sequence import Event, Sequence
from baton_lab.timing import load_profile

H200 = load_profile()


def engine(profile=H200, block_tokens=16, **changes):
    return EngineModel(profile.model_copy(update=changes), block_tokens=block_tokens)


def run(model, *sequences, at=0.0):
    for sequence in sequences:
        model.add(sequence, at)
    events = []
    while model.next_event < math.inf:
        events += model.advance(model.next_event)
    return events


def prompt(first_block, blocks, output_tokens=1, **kind):
    return Sequence(blocks * 16 + 1, output_tokens, list(range(first_block, first_block + blocks)), **kind)


def test_a_lone_request_takes_what_the_formula_says():
    sequence = Sequence(20_000, 300)
    run(engine(), sequence)

    first_ms = 14.2 + 3 * 4.39 + 0.0141 * 20_000 + 9.84e-7 * 20_000**2 / 2
    rest_ms = sum(4.39 + 0.0385 + 2.93e-5 * (20_000 + made) for made in range(1, 300))
    assert sequence.first_token_at == pytest.approx(first_ms / 1000) == H200.prefill_seconds(20_000)
    assert sequence.finished_at == pytest.approx((first_ms + rest_ms) / 1000)


def test_a_long_prompt_joins_the_batch_in_chunks_and_slows_the_streams_in_it():
    model = engine()
    stream, long = Sequence(100, 1000), Sequence(30_000, 1)
    model.add(stream, 0)
    run(model, long, at=1)

    assert long.finished_at < stream.finished_at
    assert sum(count for ms, count in model.totals.token_gaps_by_ms.items() if ms > 100) == 4


def test_a_shared_prefix_is_computed_once_and_stored_once():
    model = engine()
    first, second = prompt(0, 10, 500), prompt(0, 10, 500)
    model.add(first, 0)
    model.add(second, 0)
    model.advance(0.1)

    assert (first.cached_tokens, second.cached_tokens) == (0, 160)
    assert model.cache.used_tokens == 160 + 2 * (1 + model.generated(first))


def test_eviction_takes_the_tail_of_the_least_recently_used_prompt():
    model = engine(kv_tokens=25 * 16)
    run(model, prompt(0, 10))
    run(model, prompt(100, 10), at=1)
    run(model, prompt(200, 8), at=2)

    assert [model.cache.match(range(first, first + 10))[0] for first in (0, 100, 200)] == [6, 10, 8]


def test_a_full_cache_preempts_the_newest_request_which_still_finishes():
    model = engine(kv_tokens=1000)
    old, new = Sequence(100, 600), Sequence(100, 600)
    events = run(model, old, new)

    assert model.totals.preemptions == 1
    assert [sequence for event, sequence in events if event is Event.FINISHED] == [old, new]
    assert model.totals.generated_tokens == 1200


def test_no_more_than_max_sequences_run_at_once():
    model = engine(max_sequences=2)
    for _ in range(5):
        model.add(Sequence(10, 1000), 0)
    sample = model.sample(1)

    assert (sample.running, sample.waiting) == (2, 3)


def test_pulls_share_the_link_and_skip_what_is_cached():
    model = engine()
    run(model, prompt(0, 1000))
    warm, cold = prompt(0, 3000, pull=True), prompt(5000, 3000, pull=True)
    events = run(model, warm, cold, at=10)

    assert (warm.pulled_tokens, cold.pulled_tokens) == (32_001, 48_001)
    assert events[0] == (Event.PULLED, warm)
    assert cold.first_token_at == pytest.approx(10 + 0.0142 + 80_002 * 131_072 / 25e9 + 0.0045, abs=1e-3)


def test_a_lease_pins_its_blocks_until_it_is_released_or_expires():
    model = engine()
    released, renewed, forgotten = (prompt(first, 10, lease=True) for first in (0, 100, 200))
    for sequence in (released, renewed, forgotten):
        model.add(sequence, 0)
    model.remove(released, 1)
    assert model.renew(renewed, 29, 20)
    assert model.cache.used_tokens == 2 * 162

    assert model.advance(31)[-1] == (Event.EXPIRED, forgotten)
    assert not model.renew(forgotten, 31)
    assert model.advance(50) == [(Event.EXPIRED, renewed)]
    assert model.cache.used_tokens == 0


def test_an_export_computes_only_the_last_partial_block():
    model = engine()
    stream = prompt(0, 10, 1000)
    model.add(stream, 0)
    step = model.export(stream, 1)
    model.advance(1.1)

    assert step.prompt_tokens > 300
    assert 0 < step.prompt_tokens - step.cached_tokens <= 16
    assert model.leases == 1


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="longer than the KV cache"):
        engine(kv_tokens=100).add(Sequence(90, 20), 0)


requests = st.tuples(
    st.floats(0, 0.3),
    st.integers(0, 2),
    st.integers(0, 20),
    st.integers(1, 200),
    st.sampled_from([{}, {}, {"pull": True}, {"lease": True}]),
    st.none() | st.integers(0, 20),
)


@given(st.lists(requests, max_size=20))
@settings(derandomize=True, max_examples=60, deadline=None)
def test_skipping_ahead_gives_the_same_times_as_stopping_at_every_step_and_leaks_nothing(plan):
    def play(stop):
        model, now, sequences = engine(kv_tokens=700, max_batched_tokens=100), 0.0, []

        def wait(until):
            while (time := getattr(model, stop)) < until:
                model.advance(time)
                assert 0 <= model.cache.used_tokens <= 700

        for gap, family, blocks, output_tokens, kind, abort in plan:
            wait(now := now + gap)
            sequences.append(prompt(family * 100, blocks, output_tokens, **kind))
            model.add(sequences[-1], now)
            if abort is not None:
                model.remove(sequences[abort % len(sequences)], now)
        wait(math.inf)
        assert (model.cache.used_tokens, model.running, model.waiting, model.leases) == (0, 0, 0, 0)
        assert model.totals.generated_tokens == sum(model.generated(sequence) for sequence in sequences)
        return [sequence.finished_at for sequence in sequences]

    assert play("next_event") == pytest.approx(play("next_step"), nan_ok=True)
