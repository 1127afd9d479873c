"""The engines' StatefulSets (docs/vllm.md, section 7).

Any change to what `pod_template` returns for a released edition restarts every engine of every pool when Baton is
upgraded, so a test pins it. What may have to change at once, the hooks' code, is in a ConfigMap.
"""

import inspect
import math

from baton_core.pool import names
from baton_core.pool.edition import LATEST, Edition
from baton_core.pool.kubernetes import Volume
from baton_core.pool.names import Role
from baton_core.pool.pods import NODES_LABEL
from baton_core.pool.revision import model_hash, revision
from baton_core.pool.rules.images import named_image
from baton_core.pool.spec import InferencePool, PoolSpec
from baton_core.quantities import format_bytes, parse_bytes
from baton_core.vllm import launch, versions
from baton_operator.installation import Installation
from baton_operator.kinds import Object
from baton_operator.manifests import engine_hooks, identity, pods, router
from baton_operator.manifests.overlay import merge, overlaid

_ENGINES_SUFFIX = "engines"  # of the headless Service and of the hooks' ConfigMap
_HOOKS_MOUNT = "/etc/baton/hooks"
_HOOKS_FILE = "hooks.py"
_HOOKS_SOURCE = inspect.getsource(engine_hooks)
_STARTUP_PERIOD_SECONDS = 2
_VLLM_USER = 2000  # vLLM's image starts as root, but has this user, whose files belong to group 0


def stateful_set(pool: InferencePool, role: Role, template: Object, *, replicas: int, partition: int | None) -> Object:
    partitioned = {"type": "RollingUpdate", "rollingUpdate": {"partition": partition}}
    spec = {
        "serviceName": identity.child_name(pool, _ENGINES_SUFFIX),
        "replicas": replicas,
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"} if partition is None else partitioned,
        "selector": {"matchLabels": identity.labels(pool, role)},
        "template": template,
    }
    return identity.child(pool, "StatefulSet", role, spec=spec)


def service(pool: InferencePool) -> Object:
    """Gives each pod a DNS name, before it is ready: a multi-node engine's workers need their leader's to start."""
    spec: Object = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": identity.labels(pool)}
    spec["ports"] = [identity.headless_port(role, port) for role, port in names.ENGINE_PORTS.items()]
    return identity.child(pool, "Service", _ENGINES_SUFFIX, spec=spec)


def hooks(pool: InferencePool) -> Object:
    return identity.child(pool, "ConfigMap", _ENGINES_SUFFIX, data={_HOOKS_FILE: _HOOKS_SOURCE})


class _SpecThatPassesFlagsOn(PoolSpec):
    """A spec as the first edition reads it, to which vLLM's offload flags are arguments like any other."""

    def offload_flags(self, role: Role) -> None:
        return None


def pod_template(
    pool: InferencePool, role: Role, image: str, installation: Installation, edition: Edition = LATEST
) -> Object:
    """`image` is the engine image. The template's hash leaves out what the chart's values decide."""
    placeholder = Installation(image="baton")
    if edition is Edition.FIRST:
        placeholder = Installation(image="baton", pull_secrets=installation.pull_secrets)
        pool = pool.model_copy(update={"spec": _SpecThatPassesFlagsOn.model_construct(**dict(pool.spec))})
    without_baton_image = _unhashed_template(pool, role, image, placeholder, edition)
    digest = identity.digest(without_baton_image)
    template = _unhashed_template(pool, role, image, installation, edition)
    metadata: Object = {"labels": {identity.TEMPLATE_LABEL: digest}}
    if template != without_baton_image:
        metadata["annotations"] = {identity.IMAGE_ANNOTATION: installation.image}
    return {**template, "metadata": merge(template["metadata"], metadata)}


def _unhashed_template(
    pool: InferencePool, role: Role, image: str, installation: Installation, edition: Edition
) -> Object:
    spec = pool.spec
    engine = pool.spec.engine
    own = pool.spec.role(role)
    labels = {names.REVISION_LABEL: revision(spec, image, edition), NODES_LABEL: str(own.nodes)}
    if spec.model.updatable:
        labels[names.UPDATABLE_LABEL] = model_hash(spec)
    volumes, mounts = _volumes(pool, role)
    container: Object = _container(pool, role, edition) | {"image": image, "volumeMounts": mounts}
    version = versions.version_in_image(named_image(spec, role)[1] or image)
    container["args"] += launch.release_args(spec, role, version, edition)
    template: Object = {
        "metadata": {"labels": pool.inherited_labels | identity.labels(pool, role) | labels},
        "spec": pods.pod_spec(spec, engine, container, volumes),
    }
    if engine.simulate:
        simulated = {"name": names.ENGINE_CONTAINER, "image": engine.image or installation.image}
        additions = {"containers": [simulated | {"securityContext": pods.RESTRICTED}]}
        template = merge(template, {"spec": additions | pods.pull_secrets(installation.pull_secrets)})
    template = merge(template, {"spec": _placement(spec, role)})
    if spec.gpu_resource(role) not in (None, names.NVIDIA_GPU):
        template = merge(template, {"metadata": {"annotations": {identity.GPU_ANNOTATION: spec.gpu_resource(role)}}})
    if engine.restricted and spec.model.cache:
        owner = {"fsGroup": _VLLM_USER, "fsGroupChangePolicy": "OnRootMismatch"}
        template = merge(template, {"spec": {"securityContext": owner}})
    if engine.rdma and engine.rdma.networks:
        networks = {"k8s.v1.cni.cncf.io/networks": ",".join(engine.rdma.networks)}
        template = merge(template, {"metadata": {"annotations": networks}})
    if own.nodes > 1:
        template = merge(template, {"spec": {"schedulingGates": [{"name": identity.GATE}]}})
    if role == "decode" and spec.router.mode == "Sidecar":
        template = merge(template, router.sidecar(pool, installation, edition))
    return overlaid(template, engine=engine.pod_template, **{role: own.pod_template})


def _placement(spec: PoolSpec, role: Role) -> Object:
    """What the role adds to the node selector and the tolerations of `spec.engine`."""
    own = spec.role(role)
    tolerations = [pods.dump(toleration) for toleration in own.tolerations]
    resource = spec.gpu_resource(role)
    if resource:
        # Nodes are tainted with the resource's name, or for whole GPUs even if they offer slices.
        maker = resource.partition("/")[0]
        taints = dict.fromkeys([resource, f"{maker}/gpu"])
        tolerations += [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    return pods.present(nodeSelector=own.node_selector, tolerations=tolerations)


def _container(pool: InferencePool, role: Role, edition: Edition) -> Object:
    spec = pool.spec
    location = launch.pod_location(spec, role)
    drain = _hook(
        pool,
        role,
        "drain",
        *("--routers", f"{identity.child_name(pool, router.DISCOVERY_SERVICE)}:{names.ADMIN_PORT}"),
        *("--timeout", str(math.ceil(spec.drain_timeout))),
    )
    check: Object = {"httpGet": {"path": "/health", "port": location.port}}
    if spec.role(role).nodes > 1:
        check = _hook(pool, role, "health")  # workers serve no HTTP, and share their leader's template
    # An engine that failed its probe has nothing to drain.
    fatal = {"terminationGracePeriodSeconds": pods.EXIT_SECONDS}
    startup_failures = math.ceil(spec.engine.startup_timeout / _STARTUP_PERIOD_SECONDS)
    return pods.present(
        name=names.ENGINE_CONTAINER,
        command=launch.pod_command(spec, role, identity.child_name(pool, _ENGINES_SUFFIX), edition),
        args=launch.engine_args(spec, role, location),
        env=[
            pods.from_field("POD_IP", "status.podIP"),
            pods.from_field("POD_NAME", "metadata.name"),
            *map(pods.dump, launch.engine_env(spec, role, location, edition)),
        ],
        ports=[{"name": "engine", "containerPort": location.port}],
        resources=_resources(spec, role),
        startupProbe=_probe(check, period_seconds=_STARTUP_PERIOD_SECONDS, failures=startup_failures) | fatal,
        readinessProbe=_probe(check, period_seconds=5, failures=3),
        livenessProbe=_probe(check, period_seconds=10, failures=6) | fatal,
        lifecycle={"preStop": drain},
        securityContext=_security_context(spec),
    )


def _security_context(spec: PoolSpec) -> Object | None:
    if spec.engine.restricted:
        return {**pods.UNPRIVILEGED, "runAsUser": _VLLM_USER, "runAsGroup": 0}
    return {"capabilities": {"add": ["IPC_LOCK"]}} if spec.engine.rdma else None


def _hook(pool: InferencePool, role: Role, action: str, *arguments: str) -> Object:
    command = ["python3", "-I", f"{_HOOKS_MOUNT}/{_HOOKS_FILE}", action, "--port", str(names.ENGINE_PORTS[role])]
    nodes = pool.spec.role(role).nodes
    if nodes > 1:
        command += ["--nodes", str(nodes), "--service", identity.child_name(pool, _ENGINES_SUFFIX)]
    return {"exec": {"command": [*command, *arguments]}}


def _probe(check: Object, *, period_seconds: int, failures: int) -> Object:
    return {**check, "periodSeconds": period_seconds, "timeoutSeconds": 10, "failureThreshold": failures}


def _resources(spec: PoolSpec, role: Role) -> Object:
    own = spec.role(role)
    rdma = spec.engine.rdma
    limits = pods.present(memory=own.memory and _plus_tier(own.memory, spec, role))
    gpu_resource = spec.gpu_resource(role)
    if gpu_resource:
        limits[gpu_resource] = str(own.node_gpus)
    if rdma and rdma.resource:
        limits[rdma.resource] = str(rdma.count)
    # CPU has no limit: throttling the engine's busy threads shows directly in the time per token.
    requests = pods.present(cpu=own.cpu) | limits
    tier_bytes = _tier_bytes(spec, role)
    if tier_bytes and not own.memory:
        requests["memory"] = format_bytes(tier_bytes)  # with no limit, since what else the engine needs is not known
    return pods.present(requests=requests, limits=limits)


def _tier_bytes(spec: PoolSpec, role: Role) -> int:
    """What the offload tier takes of one pod's /dev/shm. Each pod of a rank maps and pins the rank's whole tier."""
    if spec.engine.simulate:
        return 0
    own = spec.role(role)
    return spec.offload_bytes(role) * math.ceil(own.data_parallel / own.nodes)


def _plus_tier(quantity: str, spec: PoolSpec, role: Role) -> str:
    tier_bytes = _tier_bytes(spec, role)
    return format_bytes(parse_bytes(quantity) + tier_bytes) if tier_bytes else quantity


def _volumes(pool: InferencePool, role: Role) -> tuple[list[Object], list[Object]]:
    model = pool.spec.model
    shared_memory = _plus_tier(pool.spec.role(role).shared_memory, pool.spec, role)
    volumes: list[Object] = [
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory}},
        {"name": "hooks", "configMap": {"name": identity.child_name(pool, _ENGINES_SUFFIX)}},
    ]
    mounts: list[Object] = [
        {"name": "shm", "mountPath": "/dev/shm"},
        {"name": "hooks", "mountPath": _HOOKS_MOUNT, "readOnly": True},
    ]
    weights = model.weights
    if weights:
        source = _source(weights, host_type="Directory")
        if pool.spec.engine.restricted:
            source["persistentVolumeClaim"]["readOnly"] = True  # or the kubelet would give the files to `fsGroup`
        volumes.append({"name": "weights", **source})
        mounts.append(
            pods.present(name="weights", mountPath=launch.WEIGHTS_MOUNT, subPath=weights.sub_path, readOnly=True)
        )
    cache = model.cache
    if cache:
        volumes.append({"name": "cache", **_source(cache, host_type="DirectoryOrCreate")})
        mounts.append(pods.present(name="cache", mountPath=launch.CACHE_MOUNT, subPath=cache.sub_path))
    return volumes, mounts


def _source(volume: Volume, *, host_type: str) -> Object:
    if volume.claim_name:
        return {"persistentVolumeClaim": {"claimName": volume.claim_name}}
    return {"hostPath": {"path": volume.host_path, "type": host_type}}
