"""Whether the engines are up and belong together (docs/vllm.md, section 6)."""

import itertools
import json
from typing import Any

from baton.diagnosis.facts import EngineFacts
from baton.diagnosis.findings import Check, Finding, listed
from baton.diagnosis.hosts import Host
from baton.diagnosis.snapshot import IN_PASSING, EngineStatus, Snapshot
from baton_core.pool.names import ROLES
from baton_core.prometheus import series
from baton_core.vllm import versions

_KV_HEADS = (
    "num_key_value_heads",
    "n_head_kv",
    "num_kv_heads",
    "multi_query_group_num",
    "num_attention_heads",
    "n_head",
)

_RESTART = "See its log, and restart it."
_FIXES = {
    "slow": "Look for a throttled or shared GPU on its node, or move it to another.",
    "asleep": "Wake it, with a POST to its /wake_up.",
}


def check_engines(snapshot: Snapshot) -> list[Finding]:
    check = Check("engines")
    for engine in snapshot.engines:
        if engine.state in IN_PASSING:
            state = f"{engine.state} ({engine.problem})" if engine.problem else engine.state
            check.warn(engine.name, f"{state}, so it gets no requests", "Wait. If that lasts, see its log.")
        elif not engine.ready:
            check.fail(engine.name, f"{engine.state} ({engine.problem})", _FIXES.get(engine.state, _RESTART))
        elif engine.url in snapshot.scrape_errors:
            check.skip(engine.name, f"its metrics cannot be read from here: {snapshot.scrape_errors[engine.url]}")
    ready = [engine.role for engine in snapshot.engines if engine.ready]
    if snapshot.asleep:
        check.skip("", "the pool has scaled to zero, and the doctor does not wake it")
    elif not ready:
        check.fail("", "no engine is ready, so every request is refused", "Fix what is named above, or add replicas.")
    elif not snapshot.aggregated:
        for role in set(ROLES) - set(ready):
            check.fail("", f"no {role} engine is ready, so the other role serves alone", f"Start a {role} engine.")
    return check.conclude(" and ".join(f"{ready.count(role)} {role}" for role in ROLES if role in ready) + " ready")


def check_revisions(facts: EngineFacts) -> list[Finding]:
    check = Check("revisions")
    revisions: dict[str, list[EngineStatus]] = {}
    for engine in facts.servers():
        revisions.setdefault(engine.revision, []).append(engine)
    models = {server: model.id for server, model in facts.models.items()}
    # A router over listed engines of several models makes each model a revision.
    has_several_models = len(revisions) > 1 and revisions.keys() == set(models.values())
    if has_several_models:
        if any(all(engine.role == "prefill" for engine in engines) for engines in revisions.values()):
            revisions = {"": facts.servers()}  # these were meant to hand off to the others
    elif len(revisions) > 1:
        groups = "; ".join(
            f"{name} on {listed([engine.name for engine in engines])}" for name, engines in revisions.items()
        )
        report = check.warn if facts.pairs() or facts.snapshot.aggregated else check.fail
        fix = "That is normal during a rollout. If it lasts, see the pool's Progressing condition, or revert its spec."
        report("", f"the engines differ, and only equal ones exchange KV caches: {groups}", fix)
    for engines, (what, values) in itertools.product(revisions.values(), [("vLLM", facts.versions), ("model", models)]):
        engine_by_value = {values[engine.url]: engine.name for engine in engines if engine.url in values}
        if len(engine_by_value) > 1:
            cause = ", but ".join(f"{name} has {what} {value}" for value, name in engine_by_value.items())
            check.fail("", cause, "Start every engine from one image digest and one model revision.")
    for engine in facts.servers():
        if engine.url not in facts.versions or engine.url not in models:
            check.skip(engine.name, facts.model_errors.get(engine.url, "it does not give its version"))
    served = f"the engines serve {listed(list(revisions))}" if has_several_models else "every engine has the same model"
    return check.conclude(f"{served}, on vLLM {listed(sorted(set(facts.versions.values())))}")


def check_versions(facts: EngineFacts) -> list[Finding]:
    check = Check("version")
    supported = f"{versions.OLDEST} to {versions.NEWEST}"
    for engine in facts.servers():
        version = facts.versions.get(engine.url)
        reason = versions.why_unsupported(version)
        if reason:
            check.warn(engine.name, reason, f"Run vLLM {supported}, or a release of Baton that supports this one.")
        elif not versions.release_of(version):
            check.skip(engine.name, "it does not say which release of vLLM it runs")
        elif versions.has_prompt_ids_flag(version) and facts.snapshot.lacks_connector(engine):
            _check_prompt_ids(check, facts, engine)
    return check.conclude(f"Baton supports vLLM {supported}")


def _check_prompt_ids(check: Check, facts: EngineFacts, engine: EngineStatus) -> None:
    if engine.url not in facts.hosts:
        check.skip(engine.name, facts.probe_errors[engine.url])
    elif not facts.hosts[engine.url][0].has_prompt_ids_flag:
        cause = f"vLLM {facts.versions[engine.url]} without NIXL will not resume a chat after a failure or a drain"
        check.warn(engine.name, cause, f"Add {versions.PROMPT_IDS_FLAG} to spec.engine.args.")


def check_layout(facts: EngineFacts) -> list[Finding]:
    """vLLM applies these rules only at the first transfer."""
    check = Check("layout")
    for prefill, decode in facts.pairs():
        _check_blocks(check, facts.snapshot, prefill, decode)
        unprobed = [engine for engine in (prefill, decode) if engine.url not in facts.hosts]
        if unprobed:
            check.skip(unprobed[0].name, facts.probe_errors[unprobed[0].url])
        else:
            _check_tensor_parallelism(check, facts.hosts[prefill.url][0], facts.hosts[decode.url][0])
    if not facts.pairs():
        check.skip("", "there is no pair of engines")
    return check.conclude("tensor parallelism, KV heads and block sizes fit together")


def _check_tensor_parallelism(check: Check, prefill: Host, decode: Host) -> None:
    prefill_size = prefill.tensor_parallel
    decode_size = decode.tensor_parallel
    sizes = f"tensor parallelism is {prefill_size} on prefill and {decode_size} on decode"
    if max(prefill_size, decode_size) % min(prefill_size, decode_size):
        check.fail("", sizes, "Make one of them a multiple of the other.")
        return
    if prefill_size <= decode_size:
        return
    config = prefill.model_config or {}
    heads = _kv_heads(config)
    if not heads:
        check.skip("", f"{sizes}, and the model's config.json was not found, so its KV heads are unknown")
    elif prefill_size > heads and not _may_replicate(config):
        fix = f"Lower prefill.tensorParallel to {heads}, or raise decode.tensorParallel to {prefill_size}."
        check.fail("", f"{sizes}, but the model has only {heads} KV heads, so prefill holds copies of them", fix)


def _check_blocks(check: Check, snapshot: Snapshot, prefill: EngineStatus, decode: EngineStatus) -> None:
    prefill_tokens = _block_tokens(snapshot, prefill)
    decode_tokens = _block_tokens(snapshot, decode)
    if not (prefill_tokens and decode_tokens):
        check.skip((decode if prefill_tokens else prefill).name, "it does not give its block size")
    elif decode_tokens % prefill_tokens:
        cause = f"blocks hold {prefill_tokens} tokens on prefill and {decode_tokens} on decode"
        check.fail("", cause, "Give both roles the same --block-size, in spec.engine.args.")


def _block_tokens(snapshot: Snapshot, engine: EngineStatus) -> int | None:
    labels, _ = next(series(snapshot.engine_metrics.get(engine.url, b""), "vllm:cache_config_info"), ({}, 0))
    return int(labels["block_size"]) if labels.get("block_size", "").isdecimal() else None


def _kv_heads(config: dict[str, Any]) -> int:
    if config.get("multi_query"):
        return 1
    return next((config[key] for key in _KV_HEADS if config.get(key)), 0)


def _may_replicate(config: dict[str, Any]) -> bool:
    """Latent attention and Mamba are exempt from the rule on heads."""
    text = json.dumps({key: value for key, value in config.items() if value})
    return any(sign in text for sign in ("kv_lora_rank", "mamba", "linear_attention"))
