import pytest

from baton_core.pool.router_config import router_settings
from baton_core.pool.routing import RouterSettings
from baton_core.pool.spec import PoolSpec
from baton_core.vllm.metrics import Copies, Sample
from baton_core.vllm.request import COMPLETIONS
from baton_router.endpoints.copies import CopyMeter
from tests.router.harness import body_for, paced, pool_of, split_pool_of, until


async def ask(pool, first_token, tokens=1000):
    body = body_for(COMPLETIONS, list(range(first_token, first_token + tokens)), max_tokens=2)
    return (await pool.http.post(COMPLETIONS, json=body)).raise_for_status().json()


@pytest.mark.parametrize("workers", [1, 4])
async def test_the_router_learns_the_speed_of_the_link_however_many_workers_share_it(workers):
    engine = paced(1e-6, transfer_gigabytes_per_second=1024 * 20_000 / 1e9) | {"workers": workers}
    async with split_pool_of(engine=engine, decode_tensor_parallel=workers) as pool:
        await ask(pool, 300)
        speed = await until(lambda: pool.metric("kv_load_tokens_per_second", source="transfer"))

    assert speed == pytest.approx(20_000)


async def test_the_router_learns_the_size_of_the_tier_before_a_reload_and_its_speed_from_one():
    tier_bytes = 10_000 * 1024
    engine = paced(1e-6, kv_tokens=1100, reload_gigabytes_per_second=1024 * 50_000 / 1e9)
    engine |= {"role": None, "offload_bytes": tier_bytes, "workers": 2}
    async with pool_of(0, 1, engine=engine, decode_offload_bytes=tier_bytes, decode_tensor_parallel=2) as pool:
        [rank] = pool.router.endpoints.ranks
        assert rank.sample.offload_capacity_tokens is None

        await ask(pool, 300)
        assert await until(lambda: rank.sample.offload_capacity_tokens) == pytest.approx(10_000, rel=0.01)

        await ask(pool, 2000)
        again = await ask(pool, 300)
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 992
        assert await until(lambda: pool.metric("kv_load_tokens_per_second", source="offload")) == pytest.approx(50_000)
        assert rank.sample.offload_capacity_tokens == 10_000


def complete(meter, copies):
    return meter.complete(Sample(), copies, "decode", RouterSettings())


def test_a_pull_counts_once_it_has_ended_and_not_as_it_begins():
    meter = CopyMeter()
    first = Copies(pulled_bytes=100_000, pull_seconds=1, peer_tokens=100, loaded_tokens=100)
    complete(meter, first)

    under_way = complete(meter, first._replace(peer_tokens=1000))
    assert (under_way.pulled_tokens, under_way.pull_seconds) == (100, 1)
    ended = complete(meter, Copies(pulled_bytes=1_000_000, pull_seconds=10, peer_tokens=1000, loaded_tokens=1000))
    assert (ended.pulled_tokens, ended.pull_seconds) == (1000, 10)


def test_what_another_connector_loads_does_not_make_the_link_look_faster():
    copies = Copies(pulled_bytes=100_000, pull_seconds=1, peer_tokens=100, host_tokens=900, loaded_tokens=1000)

    assert complete(CopyMeter(), copies).pulled_tokens == 100


def test_a_pool_tells_its_router_how_many_workers_each_role_has():
    spec = PoolSpec.model_validate({"model": {"name": "m"}, "decode": {"tensorParallel": 4}})
    settings = router_settings(spec)

    assert (settings.tensor_parallel("prefill"), settings.tensor_parallel("decode")) == (1, 4)
