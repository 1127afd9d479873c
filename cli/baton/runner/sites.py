"""The user's choice of where engines run, which `baton up`, `baton sweep` and the Python API share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from baton.runner.local import LocalSite
from baton.runner.site import Site
from baton.runner.slurm.site import SlurmSite
from baton_core.errors import InputError


@dataclass(frozen=True)
class SiteChoice:
    on: str = "local"
    vllm: Path | str | None = None
    first_gpu: int = 0
    srun_args: Sequence[str] | str = ()
    trusted_network: bool = False

    def __post_init__(self) -> None:
        if self.on not in ("local", "slurm"):
            raise InputError(f'on must be "local" or "slurm", not {self.on!r}')
        if not isinstance(self.first_gpu, int) or self.first_gpu < 0:
            raise InputError("first_gpu must be an integer of at least 0")
        if not isinstance(self.srun_args, Sequence):
            raise InputError("srun_args must be a list of options, or one text")
        if not isinstance(self.trusted_network, bool):
            raise InputError("trusted_network must be True or False")
        if self.on != "slurm" and (self.srun_args or self.trusted_network):
            raise InputError('srun_args and trusted_network are for on="slurm"')

    def open(self) -> Site:
        """With none of its GPUs taken."""
        if self.on == "local":
            return LocalSite(self.vllm, self.first_gpu)
        return SlurmSite(self.vllm, self.first_gpu, srun_args=self.srun_args, trusted_network=self.trusted_network)
