"""A pool's Kubernetes objects, built by pure functions. `baton render` prints what the operator applies."""

from collections.abc import Mapping, Sequence

from baton_core.pool.names import ROLE_LABEL, UPDATABLE_LABEL, Role
from baton_core.pool.spec import InferencePool
from baton_operator.installation import Installation
from baton_operator.kinds import CHILDREN, Object
from baton_operator.manifests import endpoint, engines, identity, protection, router


def render(pool: InferencePool, installation: Installation) -> list[Object]:
    """The objects of a new pool."""
    counts = pool.spec.counts()
    image = pool.spec.engine.image or installation.default_engine_image(pool.spec.engine.device)
    stateful_sets = []
    for role in pool.spec.roles:
        pods = counts[role] * pool.spec.role(role).nodes
        template = engines.pod_template(pool, role, image, installation)
        template = identity.with_check(template, identity.written_check(pool))
        stateful_sets.append(engines.stateful_set(pool, role, template, replicas=pods, partition=pods))
    sidecars = pool.spec.router.mode == "Sidecar"
    own = children(pool, installation, stateful_sets, counts, sidecars=sidecars, deployment=not sidecars)
    return [*own, endpoint.service(pool)] if pool.spec.endpoint else own


def children(
    pool: InferencePool,
    installation: Installation,
    stateful_sets: list[Object],
    counts: Mapping[Role, int],
    *,
    sidecars: bool,
    deployment: bool,
    pods: Sequence[Object] = (),
) -> list[Object]:
    """All of a pool's objects, in the order to apply them. It has both kinds of router while it changes mode.

    `pods` are those that exist, whose routers keep their rights until they have been replaced.
    """
    workloads = list(stateful_sets)
    if deployment:
        workloads.append(router.deployment(pool, installation))
    # One engine must stay, and with sidecars it must be a decode engine, since those have the routers.
    able_to_serve = counts["decode"] if sidecars else sum(counts.values())
    objects = [
        *router.access(pool, [*(workload["spec"]["template"] for workload in workloads), *pods]),
        router.settings(pool),
        *router.services(pool),
        engines.hooks(pool),
        engines.service(pool),
        protection.engine_budget(pool, _engine_pods(pool, stateful_sets, counts), spare=able_to_serve - 1),
        *workloads,
    ]
    if deployment:
        objects.append(protection.router_budget(pool))
    # vLLM lets whoever reaches an updatable engine replace its weights, so the policy stays until the last has gone.
    has_updatable_pods = any(UPDATABLE_LABEL in pod["metadata"].get("labels", {}) for pod in pods)
    if pool.spec.network_policy or pool.spec.model.updatable or has_updatable_pods:
        objects.append(protection.network_policy(pool, installation, sidecars=sidecars))
    return sorted(objects, key=lambda manifest: list(CHILDREN).index(manifest["kind"]))


def _engine_pods(pool: InferencePool, stateful_sets: list[Object], counts: Mapping[Role, int]) -> int:
    """While a pool changes shape, a role may have more pods than it is to have, or none."""
    total = 0
    for stateful_set in stateful_sets:
        role = stateful_set["spec"]["selector"]["matchLabels"][ROLE_LABEL]
        total += max(stateful_set["spec"]["replicas"], counts[role] * pool.spec.role(role).nodes)
    return total
