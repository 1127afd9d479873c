"""Makes the pods of a multi-node engine start and fail as one.

vLLM's processes cannot rejoin a running engine, so when one pod goes, the others must too. New pods wait behind a
scheduling gate, holding no GPU, until the whole set exists. Engines are let through one at a time, so that two never
end up with half of the free GPUs each.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from baton_core.pool.names import ENGINE_CONTAINER
from baton_operator.kinds import Object
from baton_operator.observe.engine import EnginePods
from baton_operator.observe.pod import Pod, seconds

MAX_SCHEDULING_SECONDS = 600.0  # enough for a cluster autoscaler to add a node
# Deleting pods resets the kubelet's back-off and loses their logs, so an engine's pods are kept at least this long.
CRASH_BACKOFF_SECONDS = 120.0


@dataclass
class Actions:
    restart: list[tuple[EnginePods, str]] = field(default_factory=list)  # with the reason
    admit: EnginePods | None = None
    backoff_until: dict[str, float] = field(default_factory=dict)  # of engines to keep behind the gate


def plan(engines: Sequence[EnginePods], backing_off: Container[str], startup_timeout: float, now: float) -> Actions:
    timeout_seconds = min(startup_timeout, MAX_SCHEDULING_SECONDS)
    actions = Actions()
    waiting = []
    scheduler_is_busy = False
    for engine in engines:
        if engine.nodes == 1:
            continue
        admitted = [pod for pod in engine.pods if not pod.gated and not pod.terminating]
        placed = [pod for pod in admitted if pod.node]
        partly_placed = 0 < len(placed) < engine.nodes
        if 0 < len(admitted) < engine.nodes:
            actions.restart.append((engine, "it lost one of its pods"))
        elif engine.complete and len({pod.template_hash for pod in engine.pods}) > 1:
            actions.restart.append((engine, "its pods were made from different templates"))
        elif partly_placed and now > min(pod.since("PodScheduled") for pod in placed) + timeout_seconds:
            actions.restart.append((engine, f"only {len(placed)} of its {engine.nodes} pods found a node"))
            actions.backoff_until[engine.name] = now + timeout_seconds
        elif admitted and _is_broken(engine, now):
            actions.restart.append((engine, "one of its processes died"))
        elif admitted:
            if any(_awaits_scheduler(pod) for pod in admitted):
                scheduler_is_busy = True
        elif engine.complete and engine.name not in backing_off:
            waiting.append(engine)
    if waiting and not scheduler_is_busy:
        actions.admit = waiting[0]
    return actions


def _awaits_scheduler(pod: Pod) -> bool:
    return not (pod.node or pod.unschedulable or pod.gates)


def _is_broken(engine: EnginePods, now: float) -> bool:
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
    restarts = int(process.get("restartCount", 0))
    return restarts + 1 if down else restarts


def _process(pod: Pod) -> Object:
    return next((each for each in pod.containers if each["name"] == ENGINE_CONTAINER), {})
