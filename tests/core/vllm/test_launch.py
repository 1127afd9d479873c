import dataclasses
import json
import subprocess

import pytest

from baton_core.pool.revision import revision
from baton_core.pool.router_config import router_settings
from baton_core.pool.spec import InferencePool
from baton_core.vllm import flags, launch
from tests.core.pools import OWN_CONNECTOR, manifest, tier


def spec_of(**spec):
    return InferencePool.model_validate(manifest(**spec)).spec


def pod_arguments(spec, role, ordinal=0):
    """What `vllm serve` gets in one pod, after the container's command has run."""
    *wrapper, _vllm, _serve = launch.pod_command(spec, role, "x-engines")
    command = [*wrapper, "printf", r"%s\0", *launch.engine_args(spec, role, launch.pod_location(spec, role))]
    env = {"POD_NAME": f"x-{role}-{ordinal}", "VLLM_HOST_IP": "127.0.0.9"}
    return subprocess.check_output(command, env=env, text=True).split("\0")[:-1]


def option(args, flag):
    return args[args.index(flag) + 1] if flag in args else None


def pod_env(spec, role="decode"):
    return {v.name: v.value or v.value_from for v in launch.engine_env(spec, role, launch.pod_location(spec, role))}


@pytest.mark.parametrize(("role", "kv_role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")])
def test_each_role_has_its_side_of_a_connector_that_fails_loudly(role, kv_role):
    config = json.loads(option(pod_arguments(spec_of(), role), "--kv-transfer-config"))
    assert config == {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_load_failure_policy": "fail"}
    assert pod_env(spec_of(), role)["VLLM_NIXL_SIDE_CHANNEL_HOST"] == "$(POD_IP)"


def test_nixl_gets_the_backend_and_settings_even_beside_a_tier():
    engine = {"transfer": {"backend": "LIBFABRIC", "config": {"num_threads": 8}}}
    alone = json.loads(option(pod_arguments(spec_of(engine=engine), "decode"), "--kv-transfer-config"))
    assert alone["kv_connector_extra_config"] == {"backends": ["LIBFABRIC"], "num_threads": 8}
    both = json.loads(option(pod_arguments(spec_of(engine=engine | tier("8Gi")), "decode"), "--kv-transfer-config"))
    assert both["kv_connector_extra_config"]["connectors"][0] == alone


def test_an_aggregated_pool_takes_a_pipeline_and_a_connector_of_its_own():
    spec = spec_of(topology="Aggregated", decode={"pipelineParallel": 2, "tensorParallel": 4, "args": OWN_CONNECTOR})
    args = pod_arguments(spec, "decode")
    assert [option(args, flag) for flag in ("--pipeline-parallel-size", OWN_CONNECTOR[0])] == ["2", OWN_CONNECTOR[1]]
    assert spec.gpus == 8


def test_hybrid_models_and_slow_loads_get_what_they_need():
    env = pod_env(spec_of(engine={"startupTimeout": "2h"}), "prefill")
    assert (env["VLLM_SSM_CONV_STATE_LAYOUT"], env["VLLM_ENGINE_READY_TIMEOUT_S"]) == ("DS", "7200")


def test_the_cache_keeps_compiled_kernels_and_hides_no_login():
    spec = spec_of(model={"cache": {"claimName": "a"}})
    in_pod = pod_env(spec)
    assert in_pod["HF_HOME"] == "/cache"
    assert all(in_pod[name].startswith("/cache/") for name in ("TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"))
    location = dataclasses.replace(launch.pod_location(spec, "decode"), has_login=True)
    local = {variable.name: variable.value for variable in launch.engine_env(spec, "decode", location)}
    assert "HF_HOME" not in local and local["HF_HUB_CACHE"] == "/cache/hub"


@pytest.mark.parametrize("nodes", [1, 2])
def test_an_engine_keeps_a_home_that_works_and_is_given_one_otherwise(tmp_path, nodes):
    *wrapper, _vllm, _serve = launch.pod_command(spec_of(decode={"nodes": nodes, "tensorParallel": 2}), "decode", "x")

    def home_and_user(**env):
        command = [*wrapper, "sh", "-c", 'echo "$HOME" "$USER"']
        return subprocess.check_output(command, env={"POD_NAME": "x-0", **env}, text=True).split()

    assert home_and_user(HOME=str(tmp_path), USER="me") == [str(tmp_path), "me"]
    assert home_and_user(HOME=str(tmp_path / "missing")) == home_and_user() == ["/tmp", "vllm"]


def test_only_the_leader_of_a_large_engine_starts_api_servers():
    spec = spec_of(decode={"nodes": 2, "dataParallel": 16, "args": ["--api-server-count", "4"]})
    counts = [flags.value(pod_arguments(spec, "decode", ordinal), "--api-server-count") for ordinal in range(2)]
    assert counts == ["4", "0"]


def test_an_aggregated_pool_never_transfers():
    spec = spec_of(topology="Aggregated", router={"disaggregate": "always"})
    assert "--kv-transfer-config" not in pod_arguments(spec, "decode")
    assert router_settings(spec).disaggregate == "never"


def test_weights_from_a_volume_are_served_under_the_models_name():
    args = pod_arguments(spec_of(model={"weights": {"claimName": "a"}, "revision": "abc"}), "decode")
    assert (args[0], option(args, "--served-model-name"), option(args, "--revision")) == ("/models", "org/model", None)


@pytest.mark.parametrize(
    ("ordinal", "rank", "leader"),
    [
        (0, "0", "127.0.0.9"),
        (1, "1", "x-decode-0.x-engines"),
        (10, "0", "127.0.0.9"),
        (11, "1", "x-decode-10.x-engines"),
    ],
)
def test_a_pod_of_a_large_engine_finds_its_rank_and_leader(ordinal, rank, leader):
    text = 'it\'s `id` $HOME; "x"'
    args = pod_arguments(
        spec_of(decode={"nodes": 2, "tensorParallel": 16, "args": ["--seed", text]}), "decode", ordinal
    )
    assert [option(args, flag) for flag in ("--nnodes", "--node-rank", "--master-addr")] == ["2", rank, leader]
    assert ("--headless" in args) == (rank != "0")
    assert option(args, "--seed") == text


def test_secrets_go_by_reference_in_the_environment():
    token, key = {"name": "hub", "key": "token"}, {"name": "engines", "key": "key"}
    env = pod_env(spec_of(model={"tokenSecret": token}, router={"engineKeySecret": key}))
    assert (env["HF_TOKEN"], env["VLLM_API_KEY"]) == ({"secretKeyRef": token}, {"secretKeyRef": key})


def test_a_roles_variables_win_over_the_pools_which_win_over_batons():
    devices = {"name": "UCX_NET_DEVICES", "value": "role"}
    engine = {"rdma": {"devices": ["mlx5_0:1", "mlx5_1:1"]}}
    assert pod_env(spec_of(engine=engine))["UCX_NET_DEVICES"] == "mlx5_0:1,mlx5_1:1"
    spec = spec_of(engine=engine | {"env": [devices | {"value": "pool"}]}, decode={"env": [devices]})
    assert [pod_env(spec, role)["UCX_NET_DEVICES"] for role in spec.roles] == ["pool", "role"]


def test_a_cpu_engine_has_a_bounded_cache_unless_the_pool_sizes_it():
    assert option(pod_arguments(spec_of(engine={"device": "CPU"}), "decode"), "--kv-cache-memory-bytes") == "2147483648"
    sized = spec_of(engine={"device": "CPU", "args": ["--kv_cache_memory_bytes=1G"]})
    assert "--kv-cache-memory-bytes" not in pod_arguments(sized, "decode")


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"revision": "abc"}},
        {"decode": {"podTemplate": {"spec": {"containers": [{"name": "vllm", "image": "vllm:2"}]}}}},
        {"model": {"kvCacheDtype": "fp8"}},
        {"model": {"weights": {"claimName": "a"}}},
        {"model": {"adapters": [{"name": "a", "path": "b"}]}},
        {"engine": {"args": ["--chat_template", "/t.jinja"]}},
        {"engine": {"args": ["--tokenizer=other"]}},
        {"decode": {"tensorParallel": 2}},
        {"engine": {"transfer": {"backend": "LIBFABRIC"}}},
        {"engine": {"transfer": {"config": {"kv_lease_duration": 60}}}},
    ],
    ids=str,
)
def test_what_the_roles_must_agree_on_changes_the_revision(change):
    assert revision(spec_of(**change), "vllm:1") != revision(spec_of(), "vllm:1")


def test_the_image_and_a_shared_flags_value_change_the_revision():
    a, b = (spec_of(engine={"args": ["--chat-template", template]}) for template in "ab")
    assert len({revision(a, "vllm:1"), revision(a, "vllm:2"), revision(b, "vllm:1")}) == 3


def test_tuning_routing_and_new_versions_of_baton_keep_the_revision():
    tuned = spec_of(
        replicas=9,
        model={"cache": {"claimName": "a"}},
        engine={"args": ["--seed", "1"], "transfer": {"backend": "UCX"}},
        decode={"maxSequences": 4},
        router={"policy": "sticky"},
    )
    assert revision(tuned, "vllm:1") == revision(spec_of(), "vllm:1") == "1842f9abd6"


def test_what_an_updatable_pool_has_loaded_is_in_neither_its_command_line_nor_its_revision():
    bare = spec_of(model={"updatable": True})
    adapters = [{"name": "a", "path": "/a"}]
    loaded = spec_of(model={"updatable": True, "adapters": adapters, "checkpoint": {"path": "/c", "version": "1"}})
    assert pod_arguments(loaded, "decode") == pod_arguments(bare, "decode")
    assert revision(loaded, "image") == revision(bare, "image") != revision(spec_of(), "image")


@pytest.mark.parametrize(("args", "has_lora"), [([], True), (["--no-enable-lora"], False)])
def test_an_updatable_engine_can_load_adapters_unless_it_is_told_not_to(args, has_lora):
    spec = spec_of(model={"updatable": True}, engine={"args": args}, decode={"dataParallel": 2})
    arguments = pod_arguments(spec, "decode")
    assert pod_env(spec)["VLLM_SERVER_DEV_MODE"] == "1"
    assert ("--enable-lora" in arguments, "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in pod_env(spec)) == (has_lora, has_lora)
    assert option(arguments, "--api-server-count") == ("1" if has_lora else None)
