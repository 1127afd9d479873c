"""Judges an updatable pool's WeightsLoaded condition."""

from baton_core.pool.spec import PoolSpec
from baton_operator.decide.weights import Update, describe
from baton_operator.events import Verdict
from baton_operator.observe.problems import Problem

CONDITION = "WeightsLoaded"
FAILED = "UpdateFailed"


def problem(update: Update | None) -> Problem | None:
    if not (update and update.problem):
        return None
    last_good = update.status.last_good
    if update.status.failure and last_good:
        return Problem(FAILED, f"{update.problem}. The pool keeps to {describe(last_good)}")
    return Problem(FAILED, update.problem)


def weights_loaded(spec: PoolSpec, update: Update, replicas: int) -> Verdict:
    wanted = describe(spec.model.wanted_weights)
    failed = problem(update)
    if failed:
        return Verdict(False, failed.reason, failed.message)
    if update.awaited:
        progress = f"{update.status.updated_replicas} of {replicas} engines have {wanted}"
        return Verdict(False, "Updating", f"{progress}; waiting for {update.awaited}")
    if not update.status.updated_replicas:
        return Verdict(True, "NoEngines", f"the pool has no engine, and each new one will load {wanted} first")
    return Verdict(True, "Loaded", f"every engine that serves has {wanted}")
