"""Whether the engines are up and belong together (docs/vllm.md, section 6)."""

import itertools
import json
from typing import Any

from baton.diagnosis.examination import Examination
from baton.diagnosis.findings import Check, Finding, listed
from baton.diagnosis.fleet import Engine, Fleet
from baton_core.pool.names import ROLES
from baton_core.prometheus import series

_KV_HEADS = (
    "num_key_value_heads",
    "n_head_kv",
    "num_kv_heads",
    "multi_query_group_num",
    "num_attention_heads",
    "n_head",
)


def check_engines(fleet: Fleet, *, asleep: bool) -> list[Finding]:
    check = Check("engines")
    for router, cause in fleet.silent.items():
        if router not in {engine.url for engine in fleet.engines}:
            check.fail(router, f"this router does not answer: {cause}", "See its log.")
    for engine in fleet.engines:
        if engine.state in ("starting", "draining"):
            state = f"{engine.state} ({engine.problem})" if engine.problem else engine.state
            check.warn(engine.name, f"{state}, so it gets no requests", "Wait. If that lasts, see its log.")
        elif not engine.ready:
            check.fail(engine.name, f"{engine.state} ({engine.problem})", "See its log, and restart it.")
        elif engine.url in fleet.silent:
            check.skip(engine.name, f"its metrics cannot be read from here: {fleet.silent[engine.url]}")
    ready = [engine.role for engine in fleet.engines if engine.ready]
    if asleep and not ready:
        check.skip("", "the pool is scaled to zero, until its next request")
    elif not ready:
        check.fail("", "no engine is ready, so every request is refused", "Fix what is named above, or add replicas.")
    elif not fleet.aggregated:
        for role in set(ROLES) - set(ready):
            check.fail("", f"no {role} engine is ready, so the other role serves alone", f"Start a {role} engine.")
    return check.conclude(" and ".join(f"{ready.count(role)} {role}" for role in ROLES if role in ready) + " ready")


def check_revisions(seen: Examination) -> list[Finding]:
    check = Check("revisions")
    revisions: dict[str, list[Engine]] = {}
    for engine in seen.servers():
        revisions.setdefault(engine.revision, []).append(engine)
    if len(revisions) > 1:
        groups = "; ".join(f"{name} on {listed([e.name for e in engines])}" for name, engines in revisions.items())
        report = check.warn if seen.pairs() or seen.fleet.aggregated else check.fail
        fix = "That is normal during a rollout. If it lasts, see the pool's Progressing condition, or revert its spec."
        report("", f"the engines differ, and only equal ones exchange KV caches: {groups}", fix)
    models = {server: model.id for server, model in seen.models.items()}
    for engines, (what, values) in itertools.product(revisions.values(), [("vLLM", seen.versions), ("model", models)]):
        if len({values[engine.url] for engine in engines if engine.url in values}) > 1:
            kinds = {values[engine.url]: engine.name for engine in engines if engine.url in values}
            cause = ", but ".join(f"{name} has {what} {value}" for value, name in kinds.items())
            check.fail("", cause, "Start every engine from one image digest and one model revision.")
    for engine in seen.servers():
        if engine.url not in seen.versions or engine.url not in models:
            check.skip(engine.name, seen.refused.get(engine.url, "it does not give its version"))
    return check.conclude(f"every engine has the same model, on vLLM {listed(sorted(set(seen.versions.values())))}")


def check_layout(seen: Examination) -> list[Finding]:
    """vLLM applies these rules only at the first transfer."""
    check = Check("layout")
    for prefill, decode in seen.pairs():
        _check_blocks(check, seen.fleet, prefill, decode)
        if unseen := [engine for engine in (prefill, decode) if engine.url not in seen.hosts]:
            check.skip(unseen[0].name, seen.unseen[unseen[0].url])
            continue
        source, target = seen.hosts[prefill.url][0], seen.hosts[decode.url][0]
        theirs, ours = source.tensor_parallel, target.tensor_parallel
        sizes = f"tensor parallelism is {theirs} on prefill and {ours} on decode"
        if max(theirs, ours) % min(theirs, ours):
            check.fail("", sizes, "Make one of them a multiple of the other.")
        elif theirs > ours and not (heads := _kv_heads(source.model_config or {})):
            check.skip("", f"{sizes}, and the model's config.json was not found, so its KV heads are unknown")
        elif theirs > ours and theirs > heads and not _may_replicate(source.model_config or {}):
            fix = f"Lower prefill.tensorParallel to {heads}, or raise decode.tensorParallel to {theirs}."
            check.fail("", f"{sizes}, but the model has only {heads} KV heads, so prefill holds copies of them", fix)
    if not seen.pairs():
        check.skip("", "there is no pair of engines")
    return check.conclude("tensor parallelism, KV heads and block sizes fit together")


def _check_blocks(check: Check, fleet: Fleet, prefill: Engine, decode: Engine) -> None:
    theirs, ours = _block_tokens(fleet, prefill), _block_tokens(fleet, decode)
    if not (theirs and ours):
        check.skip((decode if theirs else prefill).name, "it does not give its block size")
    elif ours % theirs:
        cause = f"blocks hold {theirs} tokens on prefill and {ours} on decode"
        check.fail("", cause, "Give both roles the same --block-size, in spec.engine.args.")


def _block_tokens(fleet: Fleet, engine: Engine) -> int | None:
    labels, _ = next(series(fleet.engine_pages.get(engine.url, b""), "vllm:cache_config_info"), ({}, 0))
    return int(labels["block_size"]) if labels.get("block_size", "").isdecimal() else None


def _kv_heads(config: dict[str, Any]) -> int:
    return 1 if config.get("multi_query") else next((config[key] for key in _KV_HEADS if config.get(key)), 0)


def _may_replicate(config: dict[str, Any]) -> bool:
    """Latent attention and Mamba are exempt from the rule on heads."""
    text = json.dumps({key: value for key, value in config.items() if value})
    return any(sign in text for sign in ("kv_lora_rank", "mamba", "linear_attention"))
