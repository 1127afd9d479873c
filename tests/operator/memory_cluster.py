"""An API server in memory, with as much of the controllers and the kubelet as a reconcile can see."""

import copy
import itertools
import json
import time
from datetime import UTC, datetime

from baton_core.pool import names
from baton_core.pool.pods import is_leader
from baton_operator.cluster import ApiError
from baton_operator.installation import Installation
from baton_operator.manifests.identity import template_id
from baton_operator.manifests.overlay import merge
from baton_operator.observe.pod import Pod
from baton_operator.reconcile import Reconciler


def stamp(seconds_ago=0):
    return datetime.fromtimestamp(time.time() - seconds_ago, UTC).isoformat()


def condition(type_, status="True", seconds_ago=60, **more):
    return {"type": type_, "status": status, "lastTransitionTime": stamp(seconds_ago), **more}


def address(pod):
    return f"pod-{pod['metadata'].get('uid')}.invalid"


def run_well(pod):
    pod["spec"]["nodeName"] = "node"
    pod["status"] = {
        "phase": "Running",
        "podIP": address(pod),
        "conditions": [condition(type_) for type_ in ("PodScheduled", "ContainersReady", "Ready")],
        "containerStatuses": [{"name": "vllm", "ready": True, "state": {"running": {"startedAt": stamp(90)}}}],
    }


def find_no_node(pod, message="0/3 nodes are available: 3 Insufficient nvidia.com/gpu. preemption: 0/3 nodes"):
    pod["spec"].pop("nodeName", None)
    unscheduled = condition("PodScheduled", "False", reason="Unschedulable", message=message)
    pod["status"] = {"phase": "Pending", "conditions": [unscheduled]}


def fail(pod, **container):
    pod["spec"]["nodeName"] = "node"
    status = {"name": "vllm", "image": "image:1", "state": {"waiting": {"reason": "CrashLoopBackOff"}}, **container}
    pod["status"] = {"phase": "Running", "conditions": [condition("PodScheduled")], "containerStatuses": [status]}


def load(pod, restarts=0):
    """Its process runs, and the pod has never been ready."""
    fail(pod, state={"running": {"startedAt": stamp(5)}}, restartCount=restarts)
    pod["status"]["conditions"] += [condition("Ready", "False", 600), condition("Initialized", seconds_ago=600)]
    pod["metadata"]["creationTimestamp"] = stamp(600)


class MemoryCluster:
    """Holds one pool, `p`. `kubelet` is called once for each new engine pod, when nothing gates it.

    Routers find every ready engine to be well. To change that, set `router_finds` to a function of an engine's leader
    that gives the fields to replace, or `router_page` to one of a router's pod and its page that gives another or None.
    """

    pod_transport = None

    def __init__(self, kubelet=run_well, **spec):
        self.kubelet = kubelet
        self.router_finds = lambda leader: {}
        self.router_page = lambda router, page: page
        self.router_kubelet = run_well
        self.service_accepts = True
        self.exited = set()  # the pod and name of each container that has
        self.refused = set()  # the kind and name of each object that cannot be applied
        self.objects, self.writes, self.events, self.log = {}, [], [], ""
        self._uids, self._fallbacks = itertools.count(), {}
        self.pool = self.add({"apiVersion": "baton.dev/v1alpha1", "kind": names.KIND, "metadata": {"name": "p"}})
        self.pool["spec"] = {"model": {"name": "m", "revision": "abcdef1"}, **spec}
        self.start_operator()

    def start_operator(self, installation=None):
        self.reconciler = Reconciler(self, installation or Installation("baton:1"))

    def change(self, **spec):
        self.pool["spec"] = merge(self.pool["spec"], spec)
        self.pool["metadata"]["generation"] += 1

    async def settle(self, rounds=12, check=lambda: None):
        for _ in range(rounds):
            await self.reconciler.run(copy.deepcopy(self.pool))
            self._control()
            check()

    def add(self, manifest):
        defaults = {"namespace": "ns", "uid": str(next(self._uids)), "generation": 1, "creationTimestamp": stamp()}
        manifest = merge({"metadata": defaults}, copy.deepcopy(manifest))
        self.objects[manifest["kind"], manifest["metadata"]["name"]] = manifest
        return manifest

    def pods(self, prefix=("p-prefill", "p-decode")):
        return {name: pod for (kind, name), pod in self.objects.items() if kind == "Pod" and name.startswith(prefix)}

    def uids(self):
        return {name: pod["metadata"]["uid"] for name, pod in self.pods().items()}

    def condition(self, type_):
        found = next(each for each in self.pool["status"]["conditions"] if each["type"] == type_)
        return found["status"], found["reason"], found["message"]

    async def get(self, kind, namespace, name):
        return copy.deepcopy(self.objects.get((kind, name)))

    async def list(self, kind, namespace, labels="", fields=""):
        of_kind = [each for (each_kind, _), each in self.objects.items() if each_kind == kind]
        return copy.deepcopy([each for each in of_kind if fields or _has_label(each, labels or names.POOL_LABEL)])

    async def apply(self, manifest, subresource=""):
        key = self._write("apply", manifest)
        if key in self.refused:
            raise ApiError(403, "denied by a policy")
        live = self.objects.get(key) or self.add(manifest)
        live.update(copy.deepcopy({field: value for field, value in manifest.items() if field != "metadata"}))
        return copy.deepcopy(live)

    async def patch(self, target, changes):
        live = self.objects[self._write("patch", target)]
        _merge_patch(live, changes)
        return copy.deepcopy(live)

    async def delete(self, target, force=False, if_unchanged=False):
        live = self.objects[target["kind"], target["metadata"]["name"]]
        if if_unchanged and live["metadata"]["resourceVersion"] != target["metadata"]["resourceVersion"]:
            return
        del self.objects[self._write("force" if force else "delete", target)]

    async def create(self, manifest):
        if manifest["kind"] == "Event":
            self.events.append((manifest["type"], manifest["reason"], manifest["message"]))
        else:
            self._write("create", manifest)
            self.add(merge(manifest, {"metadata": {"resourceVersion": "1"}}))

    async def logs(self, namespace, pod, container, previous):
        return self.log

    async def has_exited(self, namespace, pod, container):
        return (pod, container) in self.exited

    async def read_page(self, host, port, path):
        if (port, path) != (names.ADMIN_PORT, "/engines"):
            return b""
        router = next(pod for pod in self.pods("p-").values() if address(pod) == host)
        leaders = [pod for pod in self.pods().values() if is_leader(pod) and Pod(pod).ready]
        page = self.router_page(router, {"engines": [self._engine_report(leader) for leader in leaders]})
        return b"" if page is None else json.dumps(page).encode()

    async def accepts(self, host, port):
        return self.service_accepts

    def _engine_report(self, leader):
        pod = Pod(leader)
        revision = pod.label(names.REVISION_LABEL)
        others = [Pod(other) for other in self.pods().values() if Pod(other).role != pod.role]
        has_peer = any(other.ready and other.label(names.REVISION_LABEL) == revision for other in others)
        return {
            "name": pod.name,
            "url": f"http://{pod.address}:{names.ENGINE_PORTS[pod.role]}",
            "role": pod.role,
            "revision": revision,
            "state": "draining" if pod.drained else "ready",
            "problem": None,
            "generation": {"outcome": "worked", "cause": None},
            "handoff": {"worked": has_peer, "failing": {}},
            "requests": {"served": 0, "failed": 0},
            "in_use_seconds": 3600,
        } | self.router_finds(leader)

    def _write(self, verb, target):
        self.writes.append((verb, target["kind"], target["metadata"]["name"]))
        return self.writes[-1][1:]

    def _control(self):
        for name in ("p-prefill", "p-decode"):
            stateful_set = self.objects.get(("StatefulSet", name))
            if stateful_set:
                self._control_stateful_set(name, stateful_set)
        self.objects.pop(("Pod", "p-router-a-a"), None)
        deployment = self.objects.get(("Deployment", "p-router"))
        if deployment:
            self.router_kubelet(
                self._add_pod("p-router-a-a", deployment["spec"]["template"], "ReplicaSet", "p-router-a")
            )
            deployment["status"] = {"observedGeneration": 1} | dict.fromkeys(
                ["replicas", "updatedReplicas", "readyReplicas"], deployment["spec"]["replicas"]
            )

    def _control_stateful_set(self, name, stateful_set):
        spec = stateful_set["spec"]
        fallback = self._fallbacks.setdefault(name, spec["template"])
        partition = spec["updateStrategy"].get("rollingUpdate", {}).get("partition", 0)
        wanted = [f"{name}-{ordinal}" for ordinal in range(spec["replicas"])]
        for surplus in self.pods(name).keys() - wanted:
            del self.objects["Pod", surplus]
        for ordinal, pod_name in enumerate(wanted):
            template = spec["template"] if ordinal >= partition else fallback
            pod = self.objects.get(("Pod", pod_name)) or self._add_pod(pod_name, template, "StatefulSet", name)
            if not pod["status"] and not pod["spec"].get("schedulingGates"):
                self.kubelet(pod)
        pods = self.pods(name).values()
        if all(_hash(pod) == _hash(spec["template"]) and len(pod["status"].get("conditions", [])) == 3 for pod in pods):
            self._fallbacks[name] = spec["template"]
        stateful_set["status"] = {"currentRevision": _hash(self._fallbacks[name])}

    def _add_pod(self, name, template, owner_kind, owner):
        metadata = {
            "name": name,
            "labels": {"controller-revision-hash": _hash(template)},
            "ownerReferences": [{"kind": owner_kind, "name": owner}],
        }
        return self.add(merge(template, {"kind": "Pod", "metadata": metadata, "status": {}}))


def _has_label(manifest, selector):
    key, _, value = selector.partition("=")
    labels = manifest["metadata"].get("labels", {})
    return key in labels and value in ("", labels[key])


def _merge_patch(live, changes):
    for key, value in changes.items():
        if value is None:
            live.pop(key, None)
        elif isinstance(value, dict):
            _merge_patch(live.setdefault(key, {}), value)
        else:
            live[key] = copy.deepcopy(value)


def _hash(template):
    return template_id(template)
