import time

import pytest

from tests.operator.memory_cluster import MemoryCluster, condition, fail, find_no_node, load, run_well, stamp


async def two_engines(kubelet=run_well):
    cluster = MemoryCluster(kubelet, topology="Aggregated", decode={"replicas": 2, "nodes": 2, "tensorParallel": 16})
    await cluster.settle(5)
    return cluster


def gated(cluster):
    return sorted(name for name, pod in cluster.pods().items() if pod["spec"]["schedulingGates"])


async def replaced_by_settling(cluster):
    before = cluster.uids()
    await cluster.settle(4)
    return sorted(name for name, uid in cluster.uids().items() if uid != before.get(name))


async def test_the_scheduler_gets_one_whole_engine_at_a_time():
    cluster = await two_engines(kubelet=lambda pod: None)
    assert gated(cluster) == ["p-decode-2", "p-decode-3"]


async def test_engines_are_counted_and_scaled_whole():
    cluster = await two_engines()
    assert (cluster.pool["status"]["decode"]["ready"], cluster.pool["status"]["replicas"]) == ("2/2", 2)
    cluster.change(decode={"replicas": 1})
    await cluster.settle(2)
    assert sorted(cluster.pods()) == ["p-decode-0", "p-decode-1"]


async def test_a_rollout_replaces_an_engines_pods_together():
    cluster = await two_engines()
    cluster.change(model={"revision": "v2"})
    cluster.writes.clear()
    await cluster.settle()
    assert [name[-1] for verb, _, name in cluster.writes if verb == "delete"] == ["2", "3", "0", "1"]


@pytest.mark.parametrize("lost", ["p-decode-2", "p-decode-3"])
async def test_an_engine_that_loses_a_pod_restarts_whole(lost):
    cluster = await two_engines()
    del cluster.objects["Pod", lost]
    assert await replaced_by_settling(cluster) == ["p-decode-2", "p-decode-3"]
    assert not gated(cluster)


@pytest.mark.parametrize(("restarted_seconds_ago", "replaced"), [(10, ["p-decode-0", "p-decode-1"]), (80, [])])
async def test_a_worker_that_restarts_after_the_engine_formed_takes_it_down(restarted_seconds_ago, replaced):
    cluster = await two_engines()
    [worker] = cluster.pods()["p-decode-1"]["status"]["containerStatuses"]
    worker |= {"restartCount": 1, "state": {"running": {"startedAt": stamp(restarted_seconds_ago)}}}
    assert await replaced_by_settling(cluster) == replaced


@pytest.mark.parametrize(
    ("leader_restarts", "worker_restarts", "replaced"),
    [(0, 1, []), (0, 3, []), (1, 1, []), (2, 0, ["p-decode-0", "p-decode-1"])],
)
async def test_an_engine_may_go_on_loading_until_its_leader_has_died_twice(leader_restarts, worker_restarts, replaced):
    cluster = await two_engines()
    load(cluster.pods()["p-decode-0"], leader_restarts)
    load(cluster.pods()["p-decode-1"], worker_restarts)
    assert await replaced_by_settling(cluster) == replaced


@pytest.mark.parametrize("died", ["p-decode-0", "p-decode-1"])
async def test_an_engine_that_has_been_up_is_replaced_after_one_death(died):
    cluster = await two_engines()
    for name in ("p-decode-0", "p-decode-1"):
        load(cluster.pods()[name], restarts=int(name == died))
    cluster.pods()["p-decode-0"]["status"]["conditions"][1] = condition("Ready", "False", seconds_ago=10)
    assert await replaced_by_settling(cluster) == ["p-decode-0", "p-decode-1"]


async def test_an_engine_that_keeps_crashing_while_starting_keeps_its_logs_for_a_while():
    cluster = await two_engines()
    leader = cluster.pods()["p-decode-0"]
    fail(leader, restartCount=1, lastState={"terminated": {"exitCode": 1}})
    assert await replaced_by_settling(cluster) == []
    leader["metadata"]["creationTimestamp"] = stamp(130)
    assert await replaced_by_settling(cluster) == ["p-decode-0", "p-decode-1"]


async def test_a_half_scheduled_engine_gives_its_gpus_back_and_tries_again_later(monkeypatch):
    cluster = await two_engines()
    find_no_node(cluster.pods()["p-decode-3"])
    assert await replaced_by_settling(cluster) == []
    assert cluster.condition("Degraded")[1] == "PartlyScheduled"

    cluster.pods()["p-decode-2"]["status"]["conditions"][0] = condition("PodScheduled", seconds_ago=610)
    assert await replaced_by_settling(cluster) == gated(cluster) == ["p-decode-2", "p-decode-3"]
    assert cluster.condition("Degraded")[1] == "PartlyScheduled"

    later = time.time() + 610
    monkeypatch.setattr(time, "time", lambda: later)
    await cluster.settle(2)
    assert cluster.condition("Degraded")[1] == "Healthy"
    assert not gated(cluster)
