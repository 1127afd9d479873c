"""Pools that `baton validate` and the API server must judge alike. e2e/cluster/test_validation.py uses them too."""


def manifest(name="test", **spec):
    spec = spec | {"model": {"name": "org/model"} | spec.get("model", {})}
    return {"apiVersion": "baton.dev/v1alpha1", "kind": "InferencePool", "metadata": {"name": name}, "spec": spec}


def well_provided(**spec):
    """A pool with all that `baton validate` advises."""
    advised = {"engine": {"rdma": {}}, "prefill": {"cpu": 1}, "decode": {"cpu": 1}, "router": {"replicas": 2}}
    return manifest(**spec | {part: fields | spec.get(part, {}) for part, fields in advised.items()})


def _args(*args, part="engine", **spec):
    return manifest(**spec | {part: spec.get(part, {}) | {"args": list(args)}})


def _scaled(mode="Deployment", spec=None, **autoscaling):
    return manifest(router={"mode": mode}, autoscaling={"maxReplicas": 8} | autoscaling, **spec or {})


def _transfer(**config):
    return manifest(engine={"transfer": {"config": config}})


def _checkpoint(version, **model):
    return manifest(model={"updatable": True, "checkpoint": {"path": "/ckpt/40", "version": version}} | model)


def tier(memory):
    return {"kvOffload": {"memory": memory}}


UPDATABLE = {"updatable": True}
SIDECAR = {"mode": "Sidecar"}
EXPANDABLE = [{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "max_split_size_mb:64,expandable_segments:True"}]
AGGREGATED = {"topology": "Aggregated"}
OWN_CONNECTOR = ("--kv-transfer-config", '{"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}')
CLASHES = [
    *("--port", "--port=1", "--host", "--config"),
    *("--tensor-parallel-size", "--tensor_parallel_size=2", "--tensor-par", "-tp", "-tp=2", "-dp", "-dpl", "-n2"),
    *("--pipeline-parallel-size", "-pp", "-pcp", "--served_model-name", "--model", "--api-key=hunter2", "--hf-token"),
]

# What is wrong: the field that the refusal must name, and the pool.
BAD = {
    "an endpoint with the pool's name": ("spec.endpoint.name", manifest(endpoint={"name": "test"})),
    "an endpoint with its routers' name": ("spec.endpoint.name", manifest(endpoint={"name": "test-routers"})),
    "an endpoint that cannot be a Service": ("spec.endpoint.name", manifest(endpoint={"name": "a.b"})),
    "a weight below zero": ("spec.endpoint.weight", manifest(endpoint={"name": "llm", "weight": -1})),
    "a checkpoint in a pool that is not updatable": ("spec.model.checkpoint", _checkpoint("40", updatable=False)),
    "a version that vLLM starts with": ("spec.model.checkpoint.version", _checkpoint("default")),
    "a version that would break its header": ("spec.model.checkpoint.version", _checkpoint("40\r\nx: y")),
    "a version that is a number": ("spec.model.checkpoint.version", _checkpoint(40)),
    "an adapter that could not be unloaded": (
        "spec.model.adapters",
        manifest(model=UPDATABLE | {"adapters": [{"name": "org/a", "path": "/a"}]}),
    ),
    "a tier that an update could not clear": (
        "spec.decode.args",
        _args("--kv-offloading-size=8", "--kv-offloading-backend=lmcache", part="decode", model=UPDATABLE),
    ),
    "a connector that an update could not clear": (
        "spec.engine.args",
        _args(*OWN_CONNECTOR, model=UPDATABLE, **AGGREGATED),
    ),
    "adapters to load with LoRA off": (
        "spec.engine.args",
        _args("--no-enable-lora", model=UPDATABLE | {"adapters": [{"name": "a", "path": "/a"}]}),
    ),
    "no model": ("spec.model", manifest() | {"spec": {}}),
    "model that looks like a flag": ("spec.model.name", manifest(model={"name": "--help"})),
    "a connector in place of NIXL": ("spec.engine.args", _args(*OWN_CONNECTOR)),
    "a part of NIXL's settings": ("spec.decode.args", _args("--kv_transfer_config.kv_role=kv_both", part="decode")),
    "a connector in place of the tier": ("spec.engine.args", _args(*OWN_CONNECTOR, engine=tier("8Gi"), **AGGREGATED)),
    "a connector that an offload flag would replace": (
        "spec.decode.args",
        _args(*OWN_CONNECTOR, part="decode", engine={"args": ["--kv-offloading-size=8"]}, **AGGREGATED),
    ),
    "a connector whose memory would move": (
        "spec.decode.env",
        _args(*OWN_CONNECTOR, decode={"env": EXPANDABLE}, **AGGREGATED),
    ),
    "a short lease": ("spec.engine.transfer.config.kv_lease_duration", _transfer(kv_lease_duration=29)),
    "a lease with a unit": ("spec.engine.transfer.config.kv_lease_duration", _transfer(kv_lease_duration="60s")),
    "backends twice": ("spec.engine.transfer.config.backends", _transfer(backends=["UCX"])),
    "transfers both ways": ("spec.engine.transfer.config.bidirectional_kv_xfer", _transfer(bidirectional_kv_xfer=True)),
    "a pipeline that decodes": ("spec.decode.pipelineParallel", manifest(decode={"pipelineParallel": 2})),
    "a pipeline that prefills": ("spec.prefill.pipelineParallel", manifest(prefill={"pipelineParallel": 2})),
    "a pipeline split unevenly": (
        "spec.decode.nodes",
        manifest(decode={"pipelineParallel": 3, "nodes": 2}, **AGGREGATED),
    ),
    "a pipeline over the budget": (
        "spec.autoscaling.gpuBudget",
        _scaled(spec={"decode": {"pipelineParallel": 4}, **AGGREGATED}, gpuBudget=3),
    ),
    "a GPU with no maker": ("spec.prefill.gpuResource", manifest(prefill={"gpuResource": "gpu"})),
    "a host's folder under Pod Security": (
        "spec.model.cache.hostPath",
        manifest(engine={"restricted": True}, model={"cache": {"hostPath": "/a"}}),
    ),
    "a label of Baton's own": ("spec.inheritLabels[1]", manifest(inheritLabels=["team", "baton.dev/role"])),
    "misspelt field": ("spec.decode.replica", manifest(decode={"replica": 2})),
    "snake case": ("spec.decode.tensor_parallel", manifest(decode={"tensor_parallel": 2})),
    "long name": ("metadata.name", manifest("x" * 45)),
    "dotted name": ("metadata.name", manifest("llama-3.1")),
    "name that starts with a digit": ("metadata.name", manifest("70b")),
    "negative count": ("spec.prefill.replicas", manifest(prefill={"replicas": -1})),
    "count as text": ("spec.replicas", manifest(replicas="3")),
    "bound as text": ("spec.autoscaling.maxReplicas", _scaled(maxReplicas="8")),
    "switch as text": ("spec.router.requestLog", manifest(router={"requestLog": "false"})),
    "ratio read as base 60": ("spec.ratio", manifest(ratio=181)),
    "ratio with a zero": ("spec.ratio", manifest(ratio="3:0")),
    "two kinds of count": ("spec.replicas", manifest(replicas=4, decode={"replicas": 1})),
    "ratio and role count": ("spec.replicas", manifest(ratio="chat", prefill={"replicas": 0})),
    "aggregated with prefill": ("spec.topology", manifest(topology="Aggregated", prefill={"replicas": 1})),
    "aggregated with ratio": ("spec.topology", manifest(topology="Aggregated", ratio="1:1")),
    "duration with no unit": ("spec.objectives.ttft", manifest(objectives={"ttft": "3"})),
    "zero duration": ("spec.drainTimeout", manifest(drainTimeout="0s")),
    "memory in GB": ("spec.decode.memory", manifest(decode={"memory": "16GB"})),
    "unquoted fraction of a CPU": ("spec.decode.cpu", manifest(decode={"cpu": 0.5})),
    "memory fraction in percent": ("spec.decode.gpuMemoryFraction", manifest(decode={"gpuMemoryFraction": 90})),
    "no memory fraction": ("spec.decode.gpuMemoryFraction", manifest(decode={"gpuMemoryFraction": 0})),
    "volume from nowhere": ("spec.model.weights", manifest(model={"weights": {"subPath": "llama"}})),
    "volume from two places": ("spec.model.cache", manifest(model={"cache": {"claimName": "a", "hostPath": "/a"}})),
    "an alias that is the model's name": ("spec.model.aliases", manifest(model={"servedName": "a", "aliases": ["a"]})),
    "an alias that is an adapter's name": (
        "spec.model.aliases",
        manifest(model={"aliases": ["a"], "adapters": [{"name": "a", "path": "b"}]}),
    ),
    "an alias that is the model's own name": (
        "spec.model.aliases",
        manifest(model={"name": "a/b", "aliases": ["c", "a/b"]}),
    ),
    "too many aliases": ("spec.model.aliases", manifest(model={"aliases": [f"a{number}" for number in range(17)]})),
    "an origin with a path": ("spec.router.corsOrigins[0]", manifest(router={"corsOrigins": ["https://a.example/"]})),
    "tenants of one name": ("spec.router.tenants", manifest(router={"tenants": [{"name": "a"}] * 2})),
    "a tenant with no share": (
        "spec.router.tenants[0].weight",
        manifest(router={"tenants": [{"name": "a", "weight": 0}]}),
    ),
    "adapters of one name": ("spec.model.adapters", manifest(model={"adapters": [{"name": "a", "path": "b"}] * 2})),
    "adapter named as the model": (
        "spec.model.adapters",
        manifest(model={"servedName": "a", "adapters": [{"name": "a", "path": "b"}]}),
    ),
    "tensor parallel 2 and 3": (
        "spec.decode.tensorParallel",
        manifest(prefill={"tensorParallel": 2}, decode={"tensorParallel": 3}),
    ),
    "a rollout with no room": ("spec.rollout.maxUnavailable", manifest(rollout={"maxUnavailable": 0})),
    "a check that cannot fail": (
        "spec.rollout.check.answerContains",
        manifest(rollout={"check": {"prompt": "a", "answerContains": ""}}),
    ),
    "more pods than GPUs": ("spec.decode.nodes", manifest(decode={"nodes": 2})),
    "ranks that straddle pods": (
        "spec.prefill.nodes",
        manifest(prefill={"nodes": 2, "tensorParallel": 2, "dataParallel": 3}),
    ),
    **{arg: ("spec.engine.args[1]", _args("--enforce-eager", arg)) for arg in CLASHES},
    "clash in a role": ("spec.decode.args[0]", _args("--port=1", part="decode")),
    "number in args": ("spec.engine.args[1]", _args("--block-size", 32)),
    "flag and value in one item": ("spec.engine.args[0]", _args("--block-size 32")),
    "template for one role": ("spec.prefill.args[0]", _args("--chat_template=/t.jinja", part="prefill")),
    "parser for one role": ("spec.decode.args[0]", _args("--tool-call-parser", "hermes", part="decode")),
    "block size for one role": ("spec.decode.args[0]", _args("--block-size", "64", part="decode")),
    "short quantization flag for one role": ("spec.decode.args[0]", _args("-qfp8", part="decode")),
    "length set twice": ("spec.engine.args", _args("--max_model_len=9", model={"maxLength": 8})),
    "batch set twice": ("spec.decode.args", _args("--max-num-seqs", "4", part="decode", decode={"maxSequences": 8})),
    "batch set for all and for one": ("spec.engine.args", _args("--max-num-seqs=4", prefill={"maxSequences": 8})),
    "side channel in env": (
        "spec.prefill.env[0].name",
        manifest(prefill={"env": [{"name": "VLLM_NIXL_SIDE_CHANNEL_HOST", "value": "0.0.0.0"}]}),
    ),
    "variable with two values": (
        "spec.engine.env[0].valueFrom",
        manifest(engine={"env": [{"name": "A", "value": "b", "valueFrom": {"fieldRef": {"fieldPath": "c"}}}]}),
    ),
    "memory that moves": ("spec.decode.env", manifest(decode={"env": EXPANDABLE})),
    "memory that moves under a tier": (
        "spec.decode.env",
        manifest(topology="Aggregated", engine=tier("64Gi"), decode={"env": EXPANDABLE}),
    ),
    "tier of no size": ("spec.engine.kvOffload.memory", manifest(engine={"kvOffload": {}})),
    **{
        f"tier of {memory!r}": ("spec.engine.kvOffload.memory", manifest(engine=tier(memory)))
        for memory in (256, "256", "256m", "256GB", -1)
    },
    "tier set twice": ("spec.engine.args", _args("--kv_offloading_size=8", engine=tier("64Gi"))),
    "tier and a role's backend": ("spec.decode.args", _args("--kv-offloading-b", part="decode", engine=tier("64Gi"))),
    "sidecar by default size": ("spec.router.mode", manifest(router=SIDECAR)),
    "sidecar at 3:1": ("spec.router.mode", manifest(router=SIDECAR, ratio="agentic", replicas=6)),
    "sidecar with prefill engines only": ("spec.router.mode", manifest(router=SIDECAR, decode={"replicas": 0})),
    "sidecar in one aggregated engine": ("spec.router.mode", manifest(router=SIDECAR, topology="Aggregated")),
    "sidecar that is only advised": ("spec.router.mode", _scaled("Sidecar", recommendOnly=True)),
    "sidecar that sleeps": ("spec.autoscaling.minReplicas", _scaled("Sidecar", minReplicas=0)),
    "sidecar with no room": ("spec.autoscaling.maxReplicas", _scaled("Sidecar", maxReplicas=2)),
    "sidecar with no decode room": (
        "spec.autoscaling.decode.maxReplicas",
        _scaled("Sidecar", decode={"maxReplicas": 1}),
    ),
    "bounds crossed": ("spec.autoscaling.maxReplicas", _scaled(minReplicas=9)),
    "no room for both roles": ("spec.autoscaling.maxReplicas", _scaled(maxReplicas=1)),
    "role bounds crossed": (
        "spec.autoscaling.prefill.maxReplicas",
        _scaled(prefill={"minReplicas": 3, "maxReplicas": 2}),
    ),
    "minimum out of reach": (
        "spec.autoscaling.minReplicas",
        _scaled(minReplicas=5, prefill={"maxReplicas": 2}, decode={"maxReplicas": 2}),
    ),
    "budget too small": ("spec.autoscaling.gpuBudget", _scaled(spec={"decode": {"tensorParallel": 4}}, gpuBudget=4)),
    "thresholds crossed": ("spec.autoscaling.thresholds", _scaled(thresholds={"decodeLowUsage": 1})),
}

GOOD = {
    "a connector of an aggregated pool's own": _args(*OWN_CONNECTOR, **AGGREGATED),
    "a pipeline with a stage on each node": manifest(decode={"pipelineParallel": 2, "nodes": 2}, **AGGREGATED),
    "NIXL's settings": _transfer(kv_lease_duration=30, bidirectional_kv_xfer=False, ucx_backend_params={"a": 1}),
    "MIG slices": manifest(engine={"gpuResource": "nvidia.com/mig-1g.10gb"}),
    "a rollout at full capacity": manifest(rollout={"maxUnavailable": 0, "maxSurge": 1}),
    "only a model": manifest(),
    "an endpoint": manifest(endpoint={"name": "llm", "weight": 0}),
    "longest name": manifest("x" * 44),
    "stopped": manifest(replicas=0, router=SIDECAR),
    "stopped by role": manifest(prefill={"replicas": 0}, decode={"replicas": 0}, router=SIDECAR),
    "fields with no value": manifest(prefill=None, engine={"args": None}),
    "quantities": manifest(decode={"cpu": 4, "memory": "1.5Gi", "gpuMemoryFraction": 1}, prefill={"cpu": "500m"}),
    "the repository's name as an alias": manifest(model={"name": "a/b", "servedName": "b", "aliases": ["a/b"]}),
    "the most aliases and adapters, with the longest names": manifest(
        model={
            "aliases": [f"{number:a>256}" for number in range(16)],
            "adapters": [{"name": f"{number:a>128}", "path": "b"} for number in range(64)],
        }
    ),
    "a checkpoint": _checkpoint("run-7.step_40"),
    "an updatable model with no LoRA": _args("--no-enable-lora", model=UPDATABLE),
    "origins": manifest(router={"corsOrigins": ["*", "http://localhost:3000"], "keepAliveWhileQueued": True}),
    "wider prefill": manifest(prefill={"tensorParallel": 8}, decode={"tensorParallel": 2}),
    "aggregated ignores prefill's layout": manifest(
        topology="Aggregated", prefill={"tensorParallel": 2, "replicas": 0}, decode={"tensorParallel": 3}
    ),
    "a rank over two pods": manifest(decode={"nodes": 4, "tensorParallel": 16, "dataParallel": 2}),
    "flags whose fields are unset": _args("--dtype", "half", "--max-model-len", "-1", "--max-num-seqs=4", "-O3"),
    "flags that resemble Baton's": _args("--model-impl=vllm", "--config-format", "hf", "--master-port=1", "-dpp=2"),
    "values that resemble flags": _args("--chat-template", "a --port b", "--middleware=--port", "", "-"),
    "tuning for one role": _args("--all2all-backend=deepep_low_latency", "-cc.mode=3", part="decode"),
    "memory that stays": _args("--enable-cumem-allocator", decode={"env": EXPANDABLE}),
    "memory that moves with no transfer": manifest(topology="Aggregated", decode={"env": EXPANDABLE}),
    **{f"tier of {memory!r}": manifest(engine=tier(memory)) for memory in ("256Gi", "1.5T", 2**36, "9000000", 0, "0")},
    "tier by vLLM's flag": _args("--kv-offloading-size", "64", part="prefill"),
    "offload flags that vLLM will refuse": _args("--kv-offloading-size=64Gi", "--kv-offloading-backend"),
    "overlay": manifest(engine={"podTemplate": {"spec": {"containers": [{"name": "vllm", "tty": True}]}}}),
    "sidecar": manifest(router=SIDECAR, decode={"replicas": 2}),
    "sidecar at 3:1": manifest(router=SIDECAR, ratio="3:1", replicas=7),
    "sidecar by ratio alone": manifest(router=SIDECAR, ratio="chat"),
    "sidecar in two aggregated engines": manifest(router=SIDECAR, topology="Aggregated", replicas=2),
    "sidecar with autoscaling": _scaled("Sidecar", maxReplicas=3, gpuBudget=3),
    "one aggregated engine at most": _scaled(spec={"topology": "Aggregated"}, minReplicas=0, maxReplicas=1),
    "one role unbounded": _scaled(minReplicas=5, decode={"maxReplicas": 1}),
}
