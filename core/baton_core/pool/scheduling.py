"""The settings that the scheduler reads. They are part of a pool's `spec.router` and of the router's own file."""

from typing import Literal

from pydantic import Field, StrictBool, StrictFloat, StrictInt

from baton_core.schema import Duration, Schema

PolicyName = Literal["latency", "round-robin", "queue-depth", "cache-aware", "sticky", "kv-cost", "load"]
LoadMeasure = Literal["kv-blocks-ratio", "remaining-steps"]


class Objectives(Schema):
    ttft: Duration = 3.0
    """The time to the first token that a request should meet."""
    tpot: Duration = 0.05
    """The mean time per later token that a request should meet."""


class LoadPolicy(Schema):
    prefill: LoadMeasure = "kv-blocks-ratio"
    """How the load of a prefill engine is measured."""
    decode: LoadMeasure = "remaining-steps"
    """How the load of a decode engine is measured."""
    top_k: StrictInt = Field(1, ge=1)
    """Pick at random among this many of the least loaded engines."""


class Rebalance(Schema):
    enabled: StrictBool = False
    """Move running requests off a decode engine that is short of KV room."""
    threshold: StrictFloat = Field(0.9, gt=0, le=1)
    """The share of an engine's KV cache in use above which requests move off it."""
    order: Literal["shortest", "longest", "latest", "waiting"] = "shortest"
    """Which requests move first."""
    concurrency: StrictInt = Field(2, ge=1)
    """The most requests that one router rebalances at a time."""


class Scheduling(Schema):
    policy: PolicyName = "latency"
    """How the engines for a request are chosen."""
    disaggregate: Literal["auto", "always", "never"] = "auto"
    """Whether a request is split over a prefill and a decode engine. `auto` lets the policy decide for each."""
    load: LoadPolicy = LoadPolicy()
    """Settings of the `load` policy."""
    rebalance: Rebalance = Rebalance()
    """Live migration between healthy decode engines."""
    scrape_interval: Duration = 0.5
    """How often a router reads each engine's metrics."""
    max_queue: StrictInt = Field(4096, ge=1)
    """The most requests that may wait in one router. The next one gets 429."""
    queue_timeout: Duration = 300.0
    """How long a request may wait in the router before it gets 503."""
