"""Plans the update of a pool's weights from its pods, whose annotations hold the assignments."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from baton_core.addresses import netloc
from baton_core.pool.names import ENGINE_PORTS, UPDATABLE_LABEL, Role
from baton_core.pool.pods import assignment_of, restarts
from baton_core.pool.revision import model_hash
from baton_core.pool.spec import InferencePool
from baton_core.pool.weights import WeightsStatus
from baton_core.vllm import launch
from baton_operator.decide import weights
from baton_operator.decide.assignments import Engine
from baton_operator.decide.engine_sets import EngineSet
from baton_operator.observe.engine import EnginePods
from baton_operator.observe.observation import Observation
from baton_operator.observe.routers import EngineReport


@dataclass(frozen=True)
class Updates:
    wanted: weights.Update | None  # of the engines that run the spec's model; None unless it is updatable
    former: Sequence[weights.Update]  # of those that a rollout is yet to replace

    @property
    def all(self) -> list[weights.Update]:
        return [self.wanted, *self.former] if self.wanted else list(self.former)

    @property
    def is_under_way(self) -> bool:
        return any(update.is_under_way for update in self.all)

    @property
    def has_withdrawn_engines(self) -> bool:
        return any(update.has_withdrawn_engines for update in self.all)


def plan_updates(
    pool: InferencePool, engine_sets: Sequence[EngineSet], seen: Observation, previous: WeightsStatus | None
) -> Updates:
    spec = pool.spec
    by_model = _engines_by_model(engine_sets, seen)
    wanted = None
    if spec.model.updatable:
        model = model_hash(spec)
        engines = by_model.pop(model, [])
        status = previous if previous and previous.model == model else WeightsStatus(model=model)
        replicas = sum(each.state.wanted for each in engine_sets)
        own_path = launch.own_weights_path(spec, launch.pod_location(spec, "decode").weights)
        target = weights.Target(spec.model.wanted_weights, pool.metadata.generation, replicas, own_path)
        wanted = weights.plan(spec, target, engines, status, seen.now)
    former = [_keep_as_they_are(pool, engines, seen.now) for engines in by_model.values()]
    return Updates(wanted, list(filter(None, former)))


def _keep_as_they_are(pool: InferencePool, engines: Sequence[Engine], now: float) -> weights.Update | None:
    """The spec's weights may not fit these engines, so one that restarts gets those of the others."""
    served = Counter(engine.assignment.weights for engine in engines if not engine.assignment.change)
    on_their_way = Counter(engine.assignment.weights for engine in engines if engine.has_work_to_do)
    if not (served or on_their_way):
        return None
    [(goal, _)] = (served or on_their_way).most_common(1)
    target = weights.Target(goal, generation=None, replicas=0, own_path=None)
    return weights.plan(pool.spec, target, engines, WeightsStatus(last_good=goal), now)


def _engines_by_model(engine_sets: Sequence[EngineSet], seen: Observation) -> dict[str, list[Engine]]:
    found = defaultdict(list)
    for engine_set in engine_sets:
        for pods in engine_set.engines:
            engine = _engine(pods, engine_set.role, seen)
            if engine:
                found[pods.pods[0].label(UPDATABLE_LABEL)].append(engine)
    return found


def _engine(pods: EnginePods, role: Role, seen: Observation) -> Engine | None:
    leader = next((pod for pod in pods.pods if pod.leads_engine and not pod.terminating), None)
    assignment = leader and assignment_of(leader.manifest)
    if not (leader and assignment):
        return None
    count = restarts(leader.manifest)
    process = f"{leader.uid}/{count}"
    views: dict[str, Sequence[EngineReport]] = {}
    for name, report in seen.routers_with_requests.items():
        # A router from before updatable pools can confirm nothing. The rollout to such a pool replaces it.
        if report is None or report.follows_weights:
            views[name] = report.about(leader) if report else []
    return Engine(
        name=leader.name,
        role=role,
        url=f"http://{netloc(leader.address, ENGINE_PORTS[role])}",
        process=process,
        restarts=count,
        is_up=pods.ready,
        assignment=assignment,
        views=views,
        load=seen.loads.get((process, assignment.serial)),
    )
