"""Disruption budgets and the network policy."""

from baton_core.pool import names
from baton_core.pool.spec import InferencePool, NetworkPolicy
from baton_operator.installation import Installation
from baton_operator.kinds import Object
from baton_operator.manifests import identity

_OPERATOR_LABELS = {"app.kubernetes.io/name": "baton", "app.kubernetes.io/component": "operator"}


def engine_budget(pool: InferencePool, pods: int, spare: int) -> Object:
    """One for both roles, since either can serve alone. It allows one eviction at least, or no node could drain.

    It counts the pods that must stay. Kubernetes would take `maxUnavailable` from the sizes of only those
    StatefulSets that have a pod, and so not miss a role that has none.
    """
    allowed = max(1, min(pool.spec.rollout.max_unavailable, spare))
    return _budget(pool, "engines", identity.engine_selector(pool), minAvailable=max(0, pods - allowed))


def router_budget(pool: InferencePool) -> Object:
    return _budget(pool, names.ROUTER, {"matchLabels": identity.labels(pool, names.ROUTER)}, maxUnavailable=1)


def network_policy(pool: InferencePool, installation: Installation, *, sidecars: bool) -> Object:
    admitted = pool.spec.network_policy or NetworkPolicy()
    engines = identity.engine_selector(pool)
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": installation.namespace}},
        "podSelector": {"matchLabels": _OPERATOR_LABELS},
    }
    routers = {"podSelector": {"matchLabels": identity.labels(pool, names.ROUTER)}}
    http = list(names.ENGINE_PORTS.values())
    if sidecars:
        http.append(names.ADMIN_PORT)
    ingress: list[Object] = [
        # UCX and NCCL listen on ports of their own choosing.
        {"from": [{"podSelector": engines}, *admitted.trainers]},
        {"from": [routers, operator, *admitted.scrapers], "ports": _tcp(*http)},
    ]
    if sidecars:
        ingress.append({"ports": _tcp(names.ROUTER_PORT)})
    if sidecars and pool.spec.endpoint:
        # Another pool's sidecar asks what this one serves before its pod gets the endpoint's label.
        any_router = {"podSelector": {"matchLabels": {names.ROUTES_LABEL: "true"}}}
        ingress += [{"ports": _tcp(names.SHARED_PORT)}, {"from": [any_router], "ports": _tcp(names.ADMIN_PORT)}]
    spec = {"podSelector": engines, "policyTypes": ["Ingress"], "ingress": ingress}
    return identity.child(pool, "NetworkPolicy", "engines", spec=spec)


def _budget(pool: InferencePool, suffix: str, selector: Object, **limit: int) -> Object:
    spec = {"selector": selector, **limit, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return identity.child(pool, "PodDisruptionBudget", suffix, spec=spec)


def _tcp(*ports: int) -> list[Object]:
    return [{"protocol": "TCP", "port": port} for port in ports]
