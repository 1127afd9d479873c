"""Judges an updatable pool's WeightsLoaded condition. The local runner words its progress the same way."""

from baton_core.pool.spec import PoolSpec
from baton_operator.decide.weights import Update, describe
from baton_operator.events import Verdict

CONDITION = "WeightsLoaded"
FAILED = "UpdateFailed"


def weights_loaded(spec: PoolSpec, update: Update, replicas: int) -> Verdict:
    status = update.status
    wanted = describe(spec.model.wanted_weights)
    if status.failure and status.last_good:
        return Verdict(False, FAILED, f"{status.failure}. The pool keeps to {describe(status.last_good)}")
    if update.problem:
        return Verdict(False, FAILED, update.problem)
    if update.awaited:
        progress = f"{status.updated_replicas} of {replicas} engines have {wanted}"
        return Verdict(False, "Updating", f"{progress}; waiting for {update.awaited}")
    if not status.updated_replicas:
        return Verdict(True, "NoEngines", f"the pool has no engine, and each new one will load {wanted} first")
    return Verdict(True, "Loaded", f"every engine that serves has {wanted}")
