"""Makes the pods of a multi-node engine start and fail as one.

vLLM's processes cannot rejoin a running engine, so when one pod goes, the others must too. New pods wait behind a
scheduling gate, holding no GPU, until the whole set exists. Engines are let through one at a time, so that two never
end up with half of the free GPUs each.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from baton_core.pool.names import ENGINE_CONTAINER
from baton_operator.decide.engine_sets import Engine
from baton_operator.kinds import Object
from baton_operator.observe.pod import Pod, seconds

MAX_PATIENCE_SECONDS = 600.0  # enough for a cluster autoscaler to add a node
# Deleting pods resets the kubelet's back-off and loses their logs, so an engine's pods are kept at least this long.
CRASH_BACKOFF_SECONDS = 120.0


@dataclass
class Actions:
    restart: list[tuple[Engine, str]] = field(default_factory=list)  # with the reason
    admit: Engine | None = None
    rest: dict[str, float] = field(default_factory=dict)  # engines to keep behind the gate, and until when


def tend(engines: Sequence[Engine], resting: Container[str], startup_timeout: float, now: float) -> Actions:
    patience = min(startup_timeout, MAX_PATIENCE_SECONDS)
    actions = Actions()
    waiting, scheduler_is_busy = [], False
    for engine in engines:
        if engine.nodes == 1:
            continue
        admitted = [pod for pod in engine.pods if not pod.gated and not pod.terminating]
        placed = [pod for pod in admitted if pod.node]
        if 0 < len(admitted) < engine.nodes:
            actions.restart.append((engine, "it lost one of its pods"))
        elif engine.complete and len({pod.template for pod in engine.pods}) > 1:
            actions.restart.append((engine, "its pods were made from different templates"))
        elif 0 < len(placed) < engine.nodes and now > min(pod.since("PodScheduled") for pod in placed) + patience:
            actions.restart.append((engine, f"only {len(placed)} of its {engine.nodes} pods found a node"))
            actions.rest[engine.name] = now + patience
        elif admitted and _broken(engine, now):
            actions.restart.append((engine, "one of its processes died"))
        elif admitted:
            scheduler_is_busy |= any(not (pod.node or pod.unschedulable or pod.gates) for pod in admitted)
        elif engine.complete and engine.name not in resting:
            waiting.append(engine)
    if waiting and not scheduler_is_busy:
        actions.admit = waiting[0]
    return actions


def _broken(engine: Engine, now: float) -> bool:
    leader = engine.pods[0]
    died = [pod for pod in engine.pods if _deaths(pod)]
    if not died:
        return False
    if leader.ready:
        # A process that came back before the leader turned ready has joined the engine.
        started = [_process(pod)["state"].get("running", {}).get("startedAt") for pod in died]
        return any(at is None or seconds(at) > leader.since("Ready") for at in started)
    # Processes that die before the engine has formed may yet form it, however long the model takes to load. If they
    # cannot, the leader exits or fails its startup probe. One exit is forgiven, since a worker's crash can cause it.
    may_yet_form = not leader.was_ready and _deaths(leader) <= 1
    return not may_yet_form and now > leader.created_at + CRASH_BACKOFF_SECONDS


def _deaths(pod: Pod) -> int:
    """The kubelet counts a death only once it has started the process again."""
    process = _process(pod)
    state = process.get("state", {})
    down = "terminated" in state or ("waiting" in state and "terminated" in process.get("lastState", {}))
    return int(process.get("restartCount", 0)) + down


def _process(pod: Pod) -> Object:
    return next((each for each in pod.containers if each["name"] == ENGINE_CONTAINER), {})
