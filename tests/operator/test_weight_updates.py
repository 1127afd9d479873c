"""Updates of the weights, through whole reconciles, with engines and routers that behave as the real ones do."""

import asyncio
import json
from dataclasses import dataclass, field

import httpx
import pytest

from baton_core.pool import names
from baton_core.pool.pods import assignment_of, restarts
from baton_operator.apply import loader
from baton_operator.decide import assignments
from tests.operator.memory_cluster import MemoryCluster, address, find_no_node, load, run_well

OWN_WEIGHTS = "/models"
MODEL = {"name": "m", "weights": {"hostPath": "/m"}, "updatable": True}


def checkpoint(version, path=None):
    return {"checkpoint": {"path": path or f"/ckpt/{version}", "version": version}}


def is_ready(pod):
    return pod["status"]["containerStatuses"][0].get("ready")


def go_down(pod):
    """Its container has died, and takes minutes to be ready again."""
    ip = address(pod)
    load(pod, restarts(pod) + 1)
    pod["status"]["podIP"] = ip


def come_back(pod):
    count = restarts(pod)
    run_well(pod)
    pod["status"]["containerStatuses"][0]["restartCount"] = count


@dataclass
class Process:
    """What one run of vLLM has loaded. The path is None after a reload has failed."""

    path: str | None = OWN_WEIGHTS
    version: str = "default"
    adapters: dict = field(default_factory=dict)
    is_paused: bool = False


class World(MemoryCluster):
    def __init__(self, **spec):
        super().__init__(**{"ratio": "2:2", "model": MODEL} | spec)
        self.missing = set()  # paths, or pairs of a pod's name and a path
        self.busy = set()  # the names of engines that still have a router's request
        self.on_reload = lambda name, path: None
        self.is_wrong = lambda process: False
        self.state_of = lambda name, process: "ready"  # in the routers' eyes, unless it is withdrawn or wrong
        self.stuck = set()  # the addresses of engines that never answer
        self.reloads = []
        self.most_out = 0
        self._requests = 0
        self._processes = {}
        self.router_finds = self._view

    @property
    def pod_transport(self):
        return httpx.MockTransport(self._answer)

    def process(self, name):
        pod = self.pods()[name]
        return self._processes.setdefault((address(pod), restarts(pod)), Process())

    def crash(self, name):
        status = self.pods()[name]["status"]["containerStatuses"][0]
        status["restartCount"] = status.get("restartCount", 0) + 1

    def serving(self):
        """The path of the weights of each engine that routers use."""
        ready = [name for name, pod in self.pods().items() if pod["status"].get("podIP") and is_ready(pod)]
        return {name: self.process(name).path for name in ready if self._view(self.pods()[name])["state"] == "ready"}

    def replace(self, **spec):
        self.pool["spec"] |= spec
        self.pool["metadata"]["generation"] += 1

    async def run(self, rounds=45):
        """Stops early once nothing happens any more."""
        activity = []
        for _ in range(rounds):
            activity.append((len(self.writes), self._requests))
            if activity[-3:] == [activity[-1]] * 3:
                return
            await self.settle(1)
            for _ in range(3):
                await asyncio.sleep(0)  # for the loads
            self.most_out = max(self.most_out, len(self.pods()) - len(self.serving()))
            for name in self.serving():
                process = self.process(name)
                assert process.path and not process.is_paused, name

    def _view(self, leader):
        written = assignment_of(leader)
        if not written:
            return {"state": "ready", "weights": {}}
        name = leader["metadata"]["name"]
        assignment = written.after_restarts(restarts(leader))
        report = {"serial": assignment.serial, "released": bool(assignment.change) and name not in self.busy}
        if assignment.change:
            return {"state": "updating", "weights": report}
        if self.is_wrong(self.process(name)):
            return {"state": "suspended", "problem": "failed rollout.check", "weights": report}
        return {"state": self.state_of(name, self.process(name)), "weights": report}

    async def _answer(self, request):
        if request.url.host in self.stuck:
            await asyncio.Event().wait()
        name = next(name for name, pod in self.pods().items() if address(pod) == request.url.host)
        self._requests += 1
        process = self.process(name)
        body = json.loads(request.content or "{}")
        route = request.url.path
        path = body.get("src") or body.get("kwargs", {}).get("weights_path")
        assert name not in self.busy and name not in self.serving()
        assert process.is_paused or route in ("/pause", "/health")
        is_missing = path in self.missing or (name, path) in self.missing
        if route == "/collective_rpc":
            self.reloads.append((name, path))
            self.on_reload(name, path)
            process.path = None if is_missing else path
        if is_missing:
            return httpx.Response(500, json={"error": {"message": "Cannot find any model weights"}})
        if route in ("/pause", "/resume"):
            process.is_paused = route == "/pause"
        elif route == "/update_weight_version":
            process.version = body["new_version"]
        elif route == "/adapters":
            process.adapters[body["name"]] = path
        elif request.method == "DELETE" and not process.adapters.pop(route.rpartition("/")[2], None):
            return httpx.Response(404)
        return httpx.Response(200)


async def started(**spec):
    world = World(**spec)
    await world.run(8)
    assert world.condition("WeightsLoaded")[:2] == ("True", "Loaded")
    world.most_out = 0
    world.reloads.clear()
    return world


def everywhere(world, path):
    return world.serving() == dict.fromkeys(world.pods(), path)


@pytest.mark.parametrize("mode", ["Deployment", "Sidecar"])
async def test_a_checkpoint_reaches_each_engine_in_turn_with_no_restart(mode):
    world = await started(router={"mode": mode})
    before = world.uids()
    world.change(model=checkpoint("1"))
    await world.run(3)
    assert world.condition("Progressing")[1] == "RollingOut"
    assert world.condition("WeightsLoaded")[:2] == ("False", "Updating")
    assert world.pool["status"]["weights"]["version"] == "default"
    await world.run()
    assert everywhere(world, "/ckpt/1")
    assert (world.uids(), world.most_out, len(world.reloads)) == (before, 1, 4)
    assert world.condition("WeightsLoaded") == ("True", "Loaded", "every engine that serves has version 1")
    assert world.condition("Progressing")[1] == "Complete"
    assert world.pool["status"]["weights"].items() >= {"version": "1", "updatedReplicas": 4}.items()
    world.writes.clear()
    await world.run(2)
    assert not world.writes


async def test_only_one_engine_is_risked_until_it_has_passed_and_one_always_serves():
    world = await started(rollout={"maxUnavailable": 10})
    world.change(model=checkpoint("1"))
    await world.run(2)
    assert world.most_out == 1
    await world.run()
    assert (world.most_out, everywhere(world, "/ckpt/1")) == (3, True)


async def test_an_engine_is_not_touched_until_every_router_has_released_it():
    world = await started()
    world.busy = set(world.pods())
    world.change(model=checkpoint("1"))
    await world.run(5)
    assert "waiting for p-router-a-a to take its requests off p-prefill-1" in world.condition("WeightsLoaded")[2]
    world.busy.clear()
    world.router_page = lambda router, page: None
    await world.run(5)
    assert not world.reloads
    world.router_page = lambda router, page: page
    await world.run()
    assert everywhere(world, "/ckpt/1")


def kill_on_reload(world):
    def die(name, path):
        if path == "/ckpt/2":
            world.crash(name)
            raise httpx.ReadError("reset")

    world.on_reload = die


BAD_CHECKPOINTS = {
    "p-prefill-1 could not load version 2 at /ckpt/2: Cannot find any": lambda world: world.missing.add("/ckpt/2"),
    "p-decode-0 could not load version 2": lambda world: world.missing.add(("p-decode-0", "/ckpt/2")),
    "with version 2, p-prefill-1 failed rollout.check": lambda world: setattr(
        world, "is_wrong", lambda process: process.path == "/ckpt/2"
    ),
    "engines died 2 times with version 2": kill_on_reload,
}


@pytest.mark.parametrize("cause", BAD_CHECKPOINTS)
async def test_a_bad_checkpoint_halts_with_its_cause_and_the_pool_returns_to_the_last_good_one(cause):
    world = await started(model=MODEL | checkpoint("1"))
    BAD_CHECKPOINTS[cause](world)
    world.change(model=checkpoint("2"))
    await world.run()
    assert (everywhere(world, "/ckpt/1"), world.most_out) == (True, 1)
    status, reason, message = world.condition("WeightsLoaded")
    assert (status, reason) == ("False", "UpdateFailed")
    assert message.startswith(cause) and message.endswith("The pool keeps to version 1")
    assert [world.condition(type_)[1] for type_ in ("Ready", "Progressing")] == ["Serving", "RolloutHalted"]

    world.reloads.clear()
    world.start_operator()
    world.crash("p-decode-0")
    await world.run(6)
    assert world.reloads == [("p-decode-0", "/ckpt/1")]
    world.change(model=checkpoint("3"))
    await world.run()
    assert everywhere(world, "/ckpt/3")
    assert world.condition("Degraded")[0] == "False"


@pytest.mark.parametrize("ratio", ["1:1", "2:2"])
async def test_a_checkpoint_that_kills_an_engine_is_tried_on_no_other(ratio):
    world = await started(ratio=ratio, model=MODEL | checkpoint("1"))

    def die(name, path):
        if path == "/ckpt/2":
            go_down(world.pods()[name])
            raise httpx.ReadError("reset")

    world.on_reload = die
    world.change(model=checkpoint("2"))
    await world.run()
    [(first, _)] = world.reloads
    assert f"waiting for {first} to work again" in world.condition("WeightsLoaded")[2]
    for _ in range(2):
        come_back(world.pods()[first])
        await world.run()
    assert {name for name, _ in world.reloads} == {first}
    assert (world.condition("WeightsLoaded")[1], everywhere(world, "/ckpt/1"), world.most_out) == (
        "UpdateFailed",
        True,
        1,
    )


async def test_a_checkpoint_that_silences_an_engine_is_tried_on_no_other():
    world = await started()
    world.state_of = lambda name, process: "silent" if process.path == "/ckpt/1" else "ready"
    world.change(model=checkpoint("1"))
    await world.run()
    assert (len(world.reloads), world.most_out) == (1, 1)


async def test_an_engine_that_never_pauses_is_restarted_and_the_weights_are_not_blamed(monkeypatch):
    world = await started()
    before = world.uids()
    world.stuck.add(address(world.pods()["p-decode-0"]))
    world.change(model=checkpoint("1"))
    monkeypatch.setattr(loader, "PAUSE_SECONDS", 0)
    for _ in range(45):
        await world.run(1)
        if world.uids().get("p-decode-0") != before["p-decode-0"]:
            world.stuck.clear()
    assert everywhere(world, "/ckpt/1") and world.condition("WeightsLoaded")[0] == "True"
    assert [name for name, uid in world.uids().items() if uid != before[name]] == ["p-decode-0"]


async def test_an_engine_that_was_drained_by_hand_holds_up_nothing():
    world = await started()
    world.state_of = lambda name, process: "draining" if name == "p-prefill-1" else "ready"
    world.change(model=checkpoint("1"))
    await world.run()
    assert world.condition("WeightsLoaded")[0] == "True"
    assert world.process("p-prefill-1").path == "/ckpt/1"


async def test_the_last_engine_that_is_up_keeps_serving():
    world = await started(ratio="1:1")
    go_down(world.pods()["p-prefill-0"])
    world.change(model=checkpoint("1"))
    await world.run()
    assert world.serving() == {"p-decode-0": OWN_WEIGHTS}
    come_back(world.pods()["p-prefill-0"])
    await world.run()
    assert everywhere(world, "/ckpt/1")


async def test_one_missing_checkpoint_after_another_restarts_no_engine():
    world = await started()
    before = world.uids()
    for version in "1234":
        world.missing.add(f"/ckpt/{version}")
        world.change(model=checkpoint(version))
        while f"could not load version {version}" not in world.condition("WeightsLoaded")[2]:
            await world.run(1)
    world.change(model=checkpoint("5"))
    await world.run()
    assert (world.uids(), everywhere(world, "/ckpt/5")) == (before, True)


async def test_a_version_that_only_some_engines_serve_cannot_name_another_directory():
    world = await started()
    world.change(model=checkpoint("2", "/a"))
    await world.run(8)
    world.change(model=checkpoint("2", "/b"))
    await world.run()
    assert "version 2 already names /a" in world.condition("WeightsLoaded")[2]
    assert "/b" not in {path for _, path in world.reloads}


@pytest.mark.parametrize(
    ("ambiguous", "advice"),
    [(checkpoint("1", "/other"), "version 1 already names /ckpt/1"), (checkpoint("2", "/ckpt/1"), "of its own")],
)
async def test_a_version_names_one_directory(ambiguous, advice):
    world = await started(model=MODEL | checkpoint("1"))
    world.change(model=ambiguous)
    await world.run(3)
    assert advice in world.condition("WeightsLoaded")[2]
    assert not world.reloads


@pytest.mark.parametrize("rounds", (1, 2, 3, 5))
async def test_an_update_outlives_the_operator_and_an_engine_at_any_step(rounds):
    world = await started()
    world.change(model=checkpoint("1"))
    await world.run(rounds)
    world.start_operator()
    world.crash("p-prefill-1")
    await world.run()
    assert everywhere(world, "/ckpt/1")


@pytest.mark.parametrize("rounds", (1, 2, 3, 5))
async def test_a_revert_at_any_step_leaves_no_engine_with_the_new_weights(rounds):
    world = await started()
    world.change(model=checkpoint("1") | {"adapters": [{"name": "a", "path": "/a"}]})
    await world.run(rounds)
    world.start_operator()
    world.replace(model=MODEL)
    await world.run()
    assert everywhere(world, OWN_WEIGHTS)
    assert not any(world.process(name).adapters for name in world.pods())


async def test_an_engine_that_is_missing_holds_up_nothing_and_is_loaded_before_it_serves():
    world = await started()
    find_no_node(world.pods()["p-decode-1"])
    world.change(model=checkpoint("1"))
    await world.run()
    assert world.condition("WeightsLoaded")[0] == "True"
    run_well(world.pods()["p-decode-1"])
    world.change(ratio="2:3")
    for _ in range(8):
        assert set(world.serving().values()) == {"/ckpt/1"}
        await world.run(1)
    assert len(world.serving()) == 5


async def test_adapters_are_added_replaced_and_removed_with_no_restart_and_no_reload():
    world = await started(model=MODEL | {"adapters": [{"name": "a", "path": "/a"}, {"name": "b", "path": "/b"}]})
    before = world.uids()
    world.change(model={"adapters": [{"name": "c", "path": "/c"}, {"name": "a", "path": "/a2"}]})
    await world.run()
    assert [world.process(name).adapters for name in world.serving()] == [{"a": "/a2", "c": "/c"}] * 4
    assert (world.uids(), world.reloads) == (before, [])


async def test_a_pinned_model_gets_its_own_weights_back_by_restarts_one_at_a_time():
    pinned = {"name": "m", "revision": "abcdef1", "updatable": True}
    world = await started(model=pinned | checkpoint("1"))
    before = world.uids()
    world.kubelet = load
    world.replace(model=pinned)
    await world.run(8)
    assert len(set(world.uids().items()) - set(before.items())) == 1
    world.kubelet = run_well
    run_well(world.pods()["p-prefill-1"])
    await world.run()
    assert everywhere(world, OWN_WEIGHTS) and not world.reloads


async def test_a_new_pool_never_serves_the_models_own_weights_and_keeps_trying_its_checkpoint(monkeypatch):
    world = World(model=MODEL | checkpoint("1"))
    world.missing.add("/ckpt/1")
    monkeypatch.setattr(assignments, "RETRY_SECONDS", 0)
    await world.run(5)
    assert not world.serving()
    assert world.condition("Ready")[:2] == ("False", "UpdateFailed")
    world.missing.clear()
    await world.run()
    assert everywhere(world, "/ckpt/1")


async def test_a_new_model_replaces_the_engines_and_the_old_ones_never_get_its_checkpoint():
    world = await started(model=MODEL | checkpoint("1"), rollout={"canaryTime": "1s"})
    old = set(world.uids().values())
    world.on_reload = lambda name, path: world.events.append(("reload", world.uids()[name] in old, path))
    world.change(model={"name": "other"} | checkpoint("2"))
    world.crash("p-decode-0")
    await world.run()
    assert {event[1:] for event in world.events if event[0] == "reload"} <= {(True, "/ckpt/1"), (False, "/ckpt/2")}
    assert everywhere(world, "/ckpt/2") and old.isdisjoint(world.uids().values())


async def test_the_network_policy_is_on_until_the_last_updatable_engine_has_gone_and_admits_trainers():
    trainer = {"podSelector": {"matchLabels": {"app": "trainer"}}}
    world = await started(networkPolicy={"trainers": [trainer]})
    on_any_port = world.objects["NetworkPolicy", "p-engines"]["spec"]["ingress"][0]
    assert trainer in on_any_port["from"] and "ports" not in on_any_port
    world.replace(model=MODEL | {"updatable": False}, networkPolicy=None)
    for _ in range(12):
        await world.run(1)
        has_updatable = any(names.UPDATABLE_LABEL in pod["metadata"]["labels"] for pod in world.pods().values())
        assert not has_updatable or ("NetworkPolicy", "p-engines") in world.objects
    assert ("NetworkPolicy", "p-engines") not in world.objects
    assert "weights" not in world.pool["status"]
