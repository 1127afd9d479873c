import json

import pytest

from baton_core.pool.revision import revision
from baton_core.pool.router_config import router_settings
from baton_core.vllm import launch
from tests.core.pools import tier
from tests.core.vllm.test_launch import option, spec_of

GIB = 2**30


def args_of(spec, role="decode"):
    return launch.engine_args(spec, role, launch.pod_location(spec, role))


def connector(spec, role="decode"):
    return json.loads(option(args_of(spec, role), "--kv-transfer-config"))


def offloading(size_bytes):
    extra = {"cpu_bytes_to_use": size_bytes}
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


@pytest.mark.parametrize(("role", "kv_role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")])
def test_the_tier_comes_after_nixl_and_a_failed_load_still_fails(role, kv_role):
    assert connector(spec_of(engine=tier("64Gi")), role) == {
        "kv_connector": "MultiConnector",
        "kv_role": kv_role,
        "kv_load_failure_policy": "fail",
        "kv_connector_extra_config": {"connectors": [connector(spec_of(), role), offloading(64 * GIB)]},
    }


def test_an_aggregated_engine_has_the_tier_alone():
    spec = spec_of(topology="Aggregated", engine=tier("1.5G"))
    assert connector(spec) == offloading(1_500_000_000)
    assert router_settings(spec).offload_bytes("prefill") == 0


def test_the_field_is_split_among_ranks_and_vllms_flag_is_for_each():
    by_field = spec_of(engine=tier("64Gi"), decode={"dataParallel": 4}, prefill={"tensorParallel": 4})
    assert [router_settings(by_field).offload_bytes(role) for role in by_field.roles] == [64 * GIB, 16 * GIB]
    by_flag = spec_of(engine={"args": ["--kv-offloading-size=16"]}, decode={"dataParallel": 4})
    assert args_of(by_flag) == args_of(by_field)


def test_a_tier_of_zero_is_none_and_no_tier_changes_the_revision():
    assert args_of(spec_of(engine=tier(0))) == args_of(spec_of())
    assert revision(spec_of(engine=tier("64Gi")), "image") == revision(spec_of(), "image")


@pytest.mark.parametrize("topology", ["Disaggregated", "Aggregated"])
@pytest.mark.parametrize(
    "spelling",
    [
        "--kv-offloading-size 1.5",
        "--kv_offloading_size=1.5",
        "--kv-offloading-s 15e-1",
        "--kv-offloading-size 9 --kv-offloading-backend native --kv-offloading-size 1.5",
    ],
)
def test_vllms_flag_is_the_same_setting_as_the_field(spelling, topology):
    by_flag = spec_of(topology=topology, engine={"args": ["--seed", "1", *spelling.split(), "--enforce-eager"]})
    by_field = spec_of(topology=topology, engine={"args": ["--seed", "1", "--enforce-eager"]} | tier("1536Mi"))
    assert args_of(by_flag) == args_of(by_field)
    assert router_settings(by_flag) == router_settings(by_field)


def test_a_roles_flag_wins_over_the_pools():
    spec = spec_of(engine={"args": ["--kv-offloading-size=8"]}, decode={"args": ["--kv-offloading-size", "0"]})
    assert spec.offload_bytes("prefill") == 8 * GIB
    assert args_of(spec, "decode") == args_of(spec_of(), "decode")


def test_lmcache_runs_beside_nixl_and_is_no_tier_of_ours():
    spec = spec_of(engine={"args": ["--kv-offloading-backend=lmcache"]}, decode={"args": ["--kv-offloading-size=8"]})
    children = connector(spec)["kv_connector_extra_config"]["connectors"]
    assert [child["kv_connector"] for child in children] == ["NixlConnector", "LMCacheMPConnector"]
    assert spec.offload_bytes("decode") == 0
    assert connector(spec, "prefill")["kv_connector"] == "NixlConnector"  # as in vLLM, a backend alone does nothing


@pytest.mark.parametrize(
    "unreadable",
    [
        *(f"--kv-offloading-size={size}" for size in ("8Gi", "nan", "inf", "-1", "")),
        "--kv-offloading=8",
        "--kv-offloading-size=8 --kv-offloading-backend=disk",
    ],
)
def test_flags_that_cannot_be_read_are_left_for_vllm_to_judge(unreadable):
    spec = spec_of(engine={"args": unreadable.split()})
    assert args_of(spec) == [*args_of(spec_of()), *unreadable.split()]
    assert spec.offload_bytes("decode") == 0
