"""What one reconcile has decided: the steps that follow apply it and report it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from baton_core.pool.names import REVISION_LABEL, Role
from baton_core.pool.spec import InferencePool
from baton_core.pool.status import PoolStatus
from baton_operator.decide import rollout, surge
from baton_operator.decide.engine_sets import EngineSet, compare
from baton_operator.decide.hold import awaited_router
from baton_operator.decide.image import engine_image
from baton_operator.decide.proof import Proof, judge
from baton_operator.decide.routers import Routers, choose_routers
from baton_operator.decide.updatable_pods import Updates, plan_updates
from baton_operator.installation import Installation
from baton_operator.manifests.identity import template_id
from baton_operator.observe.observation import Observation


@dataclass(frozen=True)
class Decision:
    image: str  # the engines'
    engine_sets: Sequence[EngineSet]
    routers: Routers
    plan: rollout.Plan
    awaited_router: str | None  # what a router must do before the plan goes beyond changes of size
    proof: Proof
    proven_templates: dict[str, str]  # for the status
    updates: Updates  # of the weights

    @property
    def revision(self) -> str:
        return str(self.engine_sets[-1].template["metadata"]["labels"][REVISION_LABEL])

    @property
    def needs_canaries(self) -> bool:
        """Whether a role's first new engines have yet to pass, while old ones remain.

        Shrinking would remove them, as they are at the top, and the rollout would take a good engine to try again.
        One that finds no node may be one too many, so it is free to go.
        """
        if not any(each.state.has_outdated for each in self.engine_sets):
            return False
        for each in self.engine_sets:
            new = [state for state in each.state.engines if state.updated and each.state.on_trial]
            pods = [pod for state in new for pod in each.engines[state.index].pods]
            if new and not any(state.ready for state in new) and not (pods and all(pod.unschedulable for pod in pods)):
                return True
        return False


def decide(
    pool: InferencePool, counts: Mapping[Role, int], installation: Installation, seen: Observation, previous: PoolStatus
) -> Decision:
    """`counts` has the engines that each role should run."""
    image = engine_image(pool, installation, seen, previous)
    engine_sets = compare(pool, counts, image, installation, seen)
    proven = _proven_before(engine_sets, previous)
    surges = surge.allowances(pool.spec, engine_sets)
    engine_sets = [_with_trial_and_surge(each, proven, surges[each.role]) for each in engine_sets]
    proof = judge(pool.spec, engine_sets, seen)
    engine_sets = [proof.apply_to(each) for each in engine_sets]
    routers = choose_routers(pool, engine_sets, seen)
    updates = plan_updates(pool, engine_sets, seen, previous.weights)
    plan = rollout.plan(
        [each.state for each in engine_sets],
        max_unavailable=pool.spec.rollout.max_unavailable,
        routers_ready=routers.deployment_ready,
        hold=proof.awaited is not None or updates.has_withdrawn_engines,
    )
    resize = rollout.resize_only(plan, [each.state for each in engine_sets])
    decode = next(each for each in engine_sets if each.role == "decode")
    awaited = awaited_router(pool, installation, seen, decode.template, takes_engine=plan != resize)
    if awaited:
        plan = resize
    proven = proven | _newly_proven(engine_sets, proof)
    return Decision(image, engine_sets, routers, plan, awaited, proof, proven, updates)


def _proven_before(engine_sets: Sequence[EngineSet], previous: PoolStatus) -> dict[str, str]:
    """A pool with no record, and no rollout under way, has nothing to go back to. What it runs is taken as it is."""
    recorded = previous.proven_templates or {}
    if any(each.state.has_outdated for each in engine_sets):
        return recorded
    return {each.role: recorded.get(each.role, template_id(each.template)) for each in engine_sets}


def _with_trial_and_surge(engine_set: EngineSet, proven: Mapping[str, str], extra: int) -> EngineSet:
    on_trial = proven.get(engine_set.role) != template_id(engine_set.template)
    return replace(engine_set, state=replace(engine_set.state, on_trial=on_trial, surge=extra))


def _newly_proven(engine_sets: Sequence[EngineSet], proof: Proof) -> dict[str, str]:
    """Both roles' templates at once, since a handoff needs both."""
    for each in engine_sets:
        engines = each.state.engines[: each.state.wanted]
        if proof.awaited or sum(engine.updated and engine.ready for engine in engines) < each.state.wanted:
            return {}
    return {each.role: template_id(each.template) for each in engine_sets if each.state.wanted}
