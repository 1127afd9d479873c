"""How a change to a pool on Kubernetes deals with other writers, and with an API server or operator that is away."""

import copy

import pytest

from baton import BatonError, InputError
from baton.api import kubernetes, updates
from baton_operator.cluster import ApiError
from tests.core.pools import manifest

CHECKPOINT = {"path": "/ckpt/1", "version": "1"}


class Api:
    """Holds one pool. `before_read` has what happens ahead of each of the next reads."""

    namespace = "ns"

    def __init__(self, **model):
        self.pool = manifest(model={"updatable": True} | model)
        self.pool["metadata"] |= {"generation": 1, "resourceVersion": "1"}
        self.before_read = []
        self.before_write = []

    def edit(self, **model):
        merged = self.pool["spec"]["model"] | model
        self.pool["spec"]["model"] = {name: value for name, value in merged.items() if value is not None}
        self.pool["metadata"]["generation"] += 1
        self.pool["metadata"]["resourceVersion"] += "1"

    def report_loaded(self):
        loaded = {"type": "WeightsLoaded", "status": "True", "reason": "Loaded", "lastTransitionTime": 0}
        self.pool["status"] = {"observedGeneration": self.pool["metadata"]["generation"], "conditions": [loaded]}

    async def get(self, kind, namespace, name):
        if self.before_read:
            self.before_read.pop(0)()
        return copy.deepcopy(self.pool) if name == "test" else None

    async def patch(self, target, changes):
        if self.before_write:
            self.before_write.pop(0)()
        if changes["metadata"]["resourceVersion"] != self.pool["metadata"]["resourceVersion"]:
            raise ApiError(409, "the object has been modified")
        self.edit(**changes["spec"]["model"])


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(kubernetes, "_READ_INTERVAL_SECONDS", 0)


def nothing():
    pass


def outage():
    raise ApiError(0, "no answer")


async def update(api, name="test", timeout_seconds=60):
    control = kubernetes.ClusterControl(api, name, None)
    await updates.apply(control, updates.with_checkpoint(CHECKPOINT["path"], 1), timeout_seconds)


async def test_a_change_keeps_another_writers_adapter_and_outlasts_an_outage():
    api = Api()
    adapters = [{"name": "a", "path": "/a"}]
    api.before_write = [lambda: api.edit(adapters=adapters)]
    api.before_read = [nothing, nothing, outage, api.report_loaded]
    await update(api)
    assert api.pool["spec"]["model"].items() >= {"checkpoint": CHECKPOINT, "adapters": adapters}.items()


async def test_the_status_of_an_earlier_spec_does_not_end_the_wait():
    api = Api()
    api.report_loaded()
    with pytest.raises(BatonError, match=r"not done within 0\.5 s, and goes on: the operator has not taken it up"):
        await update(api, timeout_seconds=0.5)


async def test_a_change_that_another_has_replaced_is_not_reported_as_done():
    api = Api()
    api.before_read = [nothing, lambda: (api.edit(checkpoint={"path": "/ckpt/2", "version": "2"}), api.report_loaded())]
    with pytest.raises(BatonError, match="someone else changed"):
        await update(api)


async def test_a_pool_must_exist_and_be_updatable():
    with pytest.raises(InputError, match="the namespace ns has no pool other"):
        await update(Api(), "other")
    with pytest.raises(InputError, match=r"set spec\.model\.updatable"):
        await update(Api(updatable=False))
