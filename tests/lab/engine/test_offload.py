import pytest

from baton_lab.engine.model import EngineModel
from baton_lab.engine.sequence import Sequence
from tests.lab.engine.test_model import H200, prompt, run


def engine(gpu_blocks, tier_blocks):
    profile = H200.model_copy(update={"kv_tokens": gpu_blocks * 16 + 2})
    return EngineModel(profile, block_tokens=16, offload_bytes=tier_blocks * 16 * profile.kv_bytes_per_token)


def in_turn(model, *sequences):
    for number, sequence in enumerate(sequences):
        run(model, sequence, at=100.0 * number)
    return sequences[-1]


def test_a_prompt_that_the_gpu_has_evicted_is_reloaded_in_the_time_that_the_profile_gives():
    model = engine(1000, 3000)
    again = in_turn(model, prompt(0, 1000), prompt(5000, 600), prompt(0, 1000))

    assert (again.cached_tokens, again.reloaded_tokens) == (16_000, 9600)
    last_token_seconds = H200.step.seconds(1, 16_000.5)
    assert again.first_token_at - again.admitted_at == pytest.approx(9600 * 131_072 / 25e9 + last_token_seconds)
    sample = model.sample(1000)
    assert (sample.offload_capacity_tokens, sample.reloaded_tokens) == (48_000, 9600)
    assert sample.reload_seconds == pytest.approx(H200.reload_seconds(9600))
    assert sample.computed_prompt_tokens == 16_001 + 9601 + 1


def test_a_tier_no_larger_than_the_gpus_cache_adds_nothing():
    again = in_turn(engine(100, 100), prompt(0, 100), prompt(500, 60), prompt(0, 100))

    assert (again.cached_tokens, again.reloaded_tokens) == (40 * 16, 0)


def test_the_tier_evicts_the_tail_of_the_prompt_that_was_used_least_recently():
    history = [prompt(0, 40), prompt(100, 40), prompt(0, 40), prompt(200, 100)]
    again = in_turn(engine(100, 150), *history, prompt(100, 40))

    assert again.reloaded_tokens == 10 * 16


def test_a_reply_is_not_saved():
    first = Sequence(161, 160, list(range(20)))
    next_turn = in_turn(engine(100, 1000), first, prompt(500, 100), prompt(0, 20))

    assert next_turn.reloaded_tokens == 160


def test_a_decode_step_pulls_even_what_the_tier_has_and_saves_what_it_pulls():
    model = engine(100, 1000)
    pulled_again = prompt(0, 100, pull=True)
    whole = in_turn(model, prompt(0, 100, pull=True), prompt(500, 100), pulled_again, prompt(500, 100), prompt(0, 100))

    assert (pulled_again.pulled_tokens, pulled_again.reloaded_tokens) == (1601, 0)
    assert whole.reloaded_tokens == 1600


def test_a_reload_does_not_hold_up_other_requests():
    model = engine(10_000, 30_000)
    in_turn(model, prompt(0, 9000), prompt(10_000, 10_000))
    reloading, short = prompt(0, 9000), Sequence(100, 5)
    run(model, reloading, short, at=1000)

    assert short.finished_at < reloading.first_token_at - 0.5


def test_an_aborted_reload_frees_its_room():
    model = engine(1000, 3000)
    in_turn(model, prompt(0, 1000), prompt(5000, 1000))
    reloading = prompt(0, 1000)
    model.add(reloading, 1000)
    assert model.sample(1000.05).waiting == model.loading == 1

    model.remove(reloading, 1000.05)
    assert (model.waiting, model.cache.used_tokens) == (0, 0)


def test_a_pull_is_timed_with_its_wait_behind_others_as_nixl_times_it():
    model = EngineModel(H200, block_tokens=16)
    run(model, Sequence(50_000, 1, pull=True), Sequence(50_000, 1, pull=True))

    sample = model.sample(1000)
    assert sample.pulled_tokens == 100_000
    assert sample.pull_seconds == pytest.approx(3 * H200.transfer_seconds(50_000))
    assert sample.offload_capacity_tokens is None
