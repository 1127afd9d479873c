"""What the operator knows about its own installation, and passes on to the pods that it makes."""

from dataclasses import dataclass

from baton_core.vllm.launch import DEFAULT_IMAGES


@dataclass(frozen=True)
class Installation:
    image: str  # Baton's own, which routers and simulated engines run
    pull_secrets: tuple[str, ...] = ()
    namespace: str = "baton-system"
    gpu_engine_image: str | None = None  # in place of vLLM's own, for pools that name none

    def default_engine_image(self, device: str) -> str:
        return self.gpu_engine_image if device == "GPU" and self.gpu_engine_image else DEFAULT_IMAGES[device]
