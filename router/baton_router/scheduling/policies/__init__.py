"""The scheduling policies. Each is one file, and one row of this table."""

from baton_core.pool.scheduling import PolicyName
from baton_router.scheduling.policies.cache_aware import CacheAware
from baton_router.scheduling.policies.kv_cost import KvCost
from baton_router.scheduling.policies.latency import Latency
from baton_router.scheduling.policies.load import Load
from baton_router.scheduling.policies.policy import Policy
from baton_router.scheduling.policies.queue_depth import QueueDepth
from baton_router.scheduling.policies.round_robin import RoundRobin
from baton_router.scheduling.policies.sticky import Sticky

POLICIES: dict[PolicyName, type[Policy]] = {
    "latency": Latency,
    "round-robin": RoundRobin,
    "queue-depth": QueueDepth,
    "cache-aware": CacheAware,
    "sticky": Sticky,
    "kv-cost": KvCost,
    "load": Load,
}
