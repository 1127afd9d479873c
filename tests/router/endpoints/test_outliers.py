"""The outlier detector against the engine model, on a virtual clock."""

import random
from typing import NamedTuple

import pytest

from baton_core.pool.routing import RouterSettings
from baton_core.vllm.metrics import Prefills
from baton_lab.engine.model import EngineModel
from baton_lab.engine.sequence import Event, Sequence
from baton_lab.timing import load_profile
from baton_router.endpoints.endpoint import Endpoint
from baton_router.endpoints.info import EndpointInfo
from baton_router.endpoints.outliers import OutlierDetector
from baton_router.scheduling import Scheduler
from baton_router.scheduling.outliers import Backoff, Pace

SCRAPE_SECONDS = 0.5


class Load(NamedTuple):
    rate: float  # requests a second
    prompt_tokens: int  # at most, as is the next
    output_tokens: int = 1
    pulled_share: float = 0


DECODE_LOADS = {
    "nearly idle": Load(1, 100, 50, 1),
    "ordinary": Load(8, 4000, 400, 1),
    "overloaded": Load(150, 4000, 1000, 1),
    "long contexts": Load(2, 120_000, 1000, 1),
    "lent prompts": Load(8, 30_000, 400, 0.5),
    "lent the longest prompts": Load(3, 120_000, 2000, 0.8),
    "many short replies": Load(80, 200, 10),
}
PREFILL_LOADS = {
    "nearly idle": Load(1, 100),
    "ordinary": Load(6, 4000),
    "overloaded": Load(60, 8000),
    "long prompts": Load(1, 120_000),
    "many short prompts": Load(100, 300),
    "lent replies": Load(30, 8000, 1000),
}
LOADS = {"decode": DECODE_LOADS, "prefill": PREFILL_LOADS}


class Server:
    def __init__(self, endpoint, load, slowdown):
        profile = load_profile()
        step = profile.step.slowed(slowdown)
        self.model = EngineModel(profile.model_copy(update={"step": step}), block_tokens=16)
        self.endpoint = endpoint
        self.load = load
        self.prefills = Prefills(0, 0, 0, 0, 0)
        self.next_arrival = 0.0

    def run_until(self, now, rng):
        load = self.load
        while self.next_arrival < now:
            lengths = rng.randint(1, load.prompt_tokens), rng.randint(1, load.output_tokens)
            self.model.add(Sequence(*lengths, pull=rng.random() < load.pulled_share), self.next_arrival)
            self.next_arrival += rng.expovariate(load.rate)
        for event, done in self.model.advance(now):
            if event is Event.FIRST_TOKEN:
                self.prefills = self.prefills._replace(first_tokens=self.prefills.first_tokens + 1)
            elif event is Event.FINISHED:
                added = 0, 1, done.first_token_at - done.admitted_at, done.prompt_tokens, done.prompt_tokens
                self.prefills = Prefills(*map(sum, zip(self.prefills, added, strict=True)))


def ready_endpoints(role, count, rng):
    settings = RouterSettings(decode=["http://127.0.0.1:1"])
    scheduler = Scheduler(settings, settings, lambda: 0, rng)
    endpoints = [Endpoint(EndpointInfo(str(n), "http://127.0.0.1:1", role), scheduler) for n in range(count)]
    for endpoint in endpoints:
        endpoint.set_health("ready", None)
        endpoint.set_warm()
    return endpoints


def states_after(seconds, role, loads, slowdowns, seed=0):
    rng = random.Random(seed)
    endpoints = ready_endpoints(role, len(loads), rng)
    detector = OutlierDetector(endpoints)
    servers = list(map(Server, endpoints, loads, slowdowns))
    for scrape in range(int(seconds / SCRAPE_SECONDS)):
        now = scrape * SCRAPE_SECONDS
        for server in servers:
            server.run_until(now, rng)
            rank = server.endpoint.first_rank
            if rank.meter.record(server.model.sample(now), server.prefills, role, now):
                detector.judge_pace(rank)
    return [endpoint.state for endpoint in endpoints]


@pytest.mark.parametrize(("role", "name"), [(role, name) for role in LOADS for name in LOADS[role]])
def test_a_healthy_engine_is_not_ejected_whatever_its_load_and_that_of_its_peer(role, name):
    for other, load in LOADS[role].items():
        assert states_after(60, role, [LOADS[role][name], load], [1, 1]) == ["ready"] * 2, other


@pytest.mark.parametrize(("role", "name"), [(role, name) for role in LOADS for name in ("nearly idle", "ordinary")])
def test_an_engine_that_is_ten_times_slower_is_ejected_although_its_work_piles_up(role, name):
    assert states_after(20, role, [LOADS[role][name]] * 3, [1, 10, 1]) == ["ready", "slow", "ready"]


@pytest.mark.parametrize(
    ("slowdowns", "ejected"), [([1, 10], 1), ([1, 10, 100], 1), ([1, 1, 1, 10, 10], 2), ([10] * 3, 0), ([1, 1, 2], 0)]
)
def test_a_majority_is_never_ejected_for_its_speed(slowdowns, ejected):
    states = states_after(60, "decode", [DECODE_LOADS["nearly idle"]] * len(slowdowns), slowdowns)
    assert states.count("slow") == ejected


@pytest.mark.parametrize(("slowdown", "verdicts"), [(1.5, [False, False]), (2.5, [True, False]), (10, [True, True])])
def test_an_engine_on_a_slower_gpu_returns_in_the_end_unless_it_would_be_ejected_again(slowdown, verdicts):
    peer, ejected = endpoints = ready_endpoints("decode", 2, random.Random(0))
    peer.first_rank.meter.latest = Pace(0.02, 1, 100, 100)
    ejected.first_rank.meter.latest = Pace(0.02 * slowdown, 1, 100, 100)
    found = []
    for _ in range(10):
        ejected.backoff.start(ejected.backoff.ends_at)
        found.append(OutlierDetector(endpoints).is_still_slow(ejected.first_rank))
    assert [found[0], found[-1]] == verdicts


def test_the_time_out_of_use_doubles_up_to_a_minute_and_starts_afresh_after_a_minute_of_health():
    backoff = Backoff()
    lengths = []
    for pause in [1000, *[5] * 7, 61]:
        backoff.start(backoff.ends_at + pause)
        lengths.append(backoff.ends_at - backoff.began_at)
    assert lengths == [1, 2, 4, 8, 16, 32, 60, 60, 1]
