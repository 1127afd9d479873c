"""What an engine of an updatable pool has loaded on top of its model, and what it is told to load."""

from pydantic import ConfigDict, Field

from baton_core.schema import Schema

BASE_VERSION = "default"  # what vLLM calls the weights that it started with


class Adapter(Schema):
    name: str = Field(pattern=r"^[^-=,\s][^=,\s]*$", max_length=128)
    """What clients put in `model` to use this adapter."""
    path: str = Field(pattern=r"^[^,]+$", max_length=1024)
    """A Hugging Face repository, or a directory that the engines can read."""


class Checkpoint(Schema):
    path: str = Field(pattern="^/", max_length=1024)
    """A directory that the engines can read, with all the model's weights. Each version needs its own."""
    version: str = Field(pattern=r"^[A-Za-z0-9][-._:+A-Za-z0-9]*$", max_length=128)
    """The name of these weights, such as `"40"`. Replies carry it in `x-baton-weights-version`."""


class Weights(Schema):
    checkpoint: Checkpoint | None = None
    """The checkpoint, unless the weights are the model's own."""
    adapters: tuple[Adapter, ...] = ()
    """The adapters, by name."""

    @property
    def version(self) -> str:
        return self.checkpoint.version if self.checkpoint else BASE_VERSION

    def adapter_path(self, name: str | None) -> str | None:
        return next((adapter.path for adapter in self.adapters if adapter.name == name), None)


AS_STARTED = Weights()


class _Tolerant(Schema):
    """A sidecar outlives upgrades of Baton, so it skips the fields that a later operator writes."""

    model_config = ConfigDict(extra="ignore")


class Change(_Tolerant):
    """What may still differ from an engine's assigned weights. Making the change twice does no harm."""

    reloads: bool = False  # the model's weights
    adapters: tuple[str, ...] = ()  # by name
    drain_seconds: float = 0  # after which routers take their requests off the engine
    failures: int = 0  # of loads in a row
    cause: str | None = None  # of the last, if that was a load of these weights
    retry_at: float = 0  # in Unix seconds


class Assignment(_Tolerant):
    """The weights of one engine. The operator or the local runner writes it, and routers follow it.

    While it has a `change`, routers give the engine no work.
    """

    serial: int = 0  # routers report the one that they follow
    restarts: int = 0  # of the engine, when this was written. A later process has lost the weights.
    weights: Weights = AS_STARTED
    change: Change | None = None

    def after_restarts(self, restarts: int) -> "Assignment":
        """What holds for the engine's present process."""
        has_nothing_to_lose = self.weights == AS_STARTED and not self.change
        if restarts == self.restarts or has_nothing_to_lose:
            return self
        return Assignment(serial=self.serial, restarts=restarts, change=Change())


UNASSIGNED = Assignment(change=Change())


class WeightsStatus(Schema):
    version: str | None = None
    """The last version that every engine had. It is `default` for the model's own weights."""
    updated_replicas: int = 0
    """The engines that serve with the checkpoint and adapters of the spec."""
    last_good: Weights | None = None
    """What the pool goes back to if an update fails."""
    model: str | None = None
    """A hash of the model that `lastGood` belongs to."""
    generation: int | None = None
    """The generation of the spec that `failure` and `crashes` are about."""
    failure: str | None = None
    """Why the update was given up. Any change to the spec tries it again."""
    crashes: tuple[str, ...] = ()
    """The engines that were started again after dying with the new weights, before any had generated with them."""
