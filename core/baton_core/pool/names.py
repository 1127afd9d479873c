"""Names and ports that the operator, the router and the tools must agree on."""

from typing import Literal

# An aggregated pool has decode engines only.
Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = ("prefill", "decode")
NAMED_RATIOS = {"agentic": "3:1", "chat": "1:2"}  # prefill to decode

GROUP = "baton.dev"
VERSION = "v1alpha1"
KIND = "InferencePool"
PLURAL = "inferencepools"
SHORT_NAME = "pdpool"

POOL_LABEL = f"{GROUP}/pool"
ROLE_LABEL = f"{GROUP}/role"  # a Role, or ROUTER on router pods
REVISION_LABEL = f"{GROUP}/revision"
ROUTES_LABEL = f"{GROUP}/routes"  # "true" on each pod that runs a router, as a sidecar or by itself
ENDPOINT_LABEL = f"{GROUP}/endpoint"  # on a shared Service, and on the routers that it selects
UPDATABLE_LABEL = f"{GROUP}/updatable"  # on an updatable pool's engine pods: a hash of the model that they start with
ROUTER = "router"

ENDPOINT_ANNOTATION = f"{GROUP}/endpoint"  # on a router's pod: the name and weight that it was last prompted to read
DRAIN_ANNOTATION = f"{GROUP}/drain"  # "true" on an engine pod
CHECK_ANNOTATION = f"{GROUP}/check"  # on an engine pod: the Check that it must pass, in JSON
WEIGHTS_ANNOTATION = f"{GROUP}/weights"  # on an updatable engine's leader: its Assignment, in JSON
PAUSE_ANNOTATION = f"{GROUP}/paused"  # "true" on a pool

NVIDIA_GPU = "nvidia.com/gpu"

ENGINE_CONTAINER = "vllm"
ROUTER_CONTAINER = "router"

ROUTER_PORT = 8000
SHARED_PORT = 8001  # behind a shared Service's port 8000
ADMIN_PORT = 9000
ENGINE_PORTS: dict[Role, int] = {"prefill": 8100, "decode": 8200}
SIDE_CHANNEL_PORT = 5600  # plus the data-parallel rank
