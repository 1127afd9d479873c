"""The revision: a hash of what a prefill and a decode engine must agree on before they may share a request."""

import hashlib
import json

from baton_core.pool.edition import LATEST, Edition
from baton_core.pool.kubernetes import engine_image_in
from baton_core.pool.role_settings import role_drafter, role_settings, role_speculation, roles_with_own_speculation
from baton_core.pool.spec import PoolSpec
from baton_core.vllm import flags, speculation
from baton_core.vllm.flag_table import Kind, flags_of, names_of
from baton_core.vllm.settings import read_settings

# The list is fixed and unset fields are left out, so that a new Baton gives a running pool the same revision.
_MODEL_FIELDS = {
    "name",
    "revision",
    "served_name",
    "weights",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "max_length",
    "load_format",
    "trust_remote_code",
    "adapters",
}
# These are hashed as `spec.engine.args` spells them. This list is fixed too.
_FIRST_FLAGS = """
    --chat-template --chat-template-content-format --default-chat-template-kwargs --trust-request-chat-template
    --tokenizer --tokenizer-mode --tokenizer-revision --skip-tokenizer-init --code-revision --trust-remote-code
    --tool-call-parser --tool-parser-plugin --enable-auto-tool-choice --exclude-tools-when-tool-choice-none
    --reasoning-parser --reasoning-parser-plugin --tool-strict-level
    --mm-processor-kwargs --media-io-kwargs --interleave-mm-strings
    --hf-overrides --hf-config-path --dtype --quantization -q --kv-cache-dtype --max-model-len --load-format
    --block-size --attention-backend --attention-config -ac --speculative-config -sc
    --spec-method --spec-model --spec-tokens --quantization-config
    --disable-hybrid-kv-cache-manager --no-disable-hybrid-kv-cache-manager
"""
_AGREED_SETTINGS = names_of(Kind.FOR_THE_POOL, Kind.MUST_AGREE)


def revision(spec: PoolSpec, image: str, edition: Edition = LATEST) -> str:
    """The value of the revision label. `image` is the engine image, with its default resolved."""
    # Routers keep apart the engines of an updatable pool that differ in what they have loaded.
    fields = (_MODEL_FIELDS - {"adapters"}) | {"updatable"} if spec.model.updatable else _MODEL_FIELDS
    agreed: dict[str, object] = {
        "model": spec.model.model_dump(mode="json", include=fields, exclude_defaults=True),
        # Every simulated engine speaks the same protocol, whichever Baton image it comes from.
        "image": None if spec.engine.simulate else image,
        "device": spec.engine.device,
        "topology": spec.topology,
        "tensorParallel": [spec.role(role).tensor_parallel for role in spec.roles],
        "args": sorted(flags.select(spec.engine.args, _FIRST_FLAGS)),
    }
    overlays = [spec.engine.pod_template, *(spec.role(role).pod_template for role in spec.roles)]
    images = [engine_image_in(overlay) for overlay in overlays]
    if any(images):
        agreed["overlayImages"] = images
    transfer = spec.engine.transfer and spec.engine.transfer.model_dump(mode="json", exclude_defaults=True)
    if transfer and spec.disaggregated:
        agreed["transfer"] = transfer
    if edition >= Edition.SECOND:
        additions = {"settings": _later_settings(spec), "speculation": _speculation_by_role(spec)}
        agreed |= {name: value for name, value in additions.items() if value}
    return _digest(agreed)


def model_hash(spec: PoolSpec) -> str:
    """Names the weights that engines start with. A checkpoint or an adapter may not fit any others."""
    return _digest(spec.model.model_dump(mode="json", include={"name", "revision", "weights"}, exclude_defaults=True))


def _digest(values: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def _later_settings(spec: PoolSpec) -> dict[str, object]:
    """What else must agree. Each role has its own entries, since a difference is only a warning."""
    hashed = read_settings(spec.engine.args, only=_FIRST_FLAGS)
    found = {}
    for role in spec.roles:
        settings = role_settings(spec, role)
        for name in _AGREED_SETTINGS:
            if settings.get(name) != hashed.get(name):
                found[f"{role} {name}"] = settings.get(name)
    return found


def _speculation_by_role(spec: PoolSpec) -> dict[str, object]:
    """Prefill's stands for both roles, so decode may change its number of tokens within a revision.

    Prefill's number counts, because a hybrid model's state depends on it. Such a model's roles have the same number.
    """
    if not spec.disaggregated or not roles_with_own_speculation(spec):
        return {}
    config = role_speculation(spec, "prefill")
    if config is None:
        return {"unread": flags.select(spec.args("prefill"), flags_of(Kind.SPECULATION))}
    if not config:
        return {}
    return {"drafter": role_drafter(spec, "prefill"), "tokens": config.get(speculation.TOKENS)}
