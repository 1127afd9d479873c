"""Turns what vLLM counts of KV cache that it copies into what the scheduler wants.

vLLM counts bytes and seconds for each worker, and states neither the size of a token nor that of its tier in CPU
memory. The scheduler thinks in tokens, and in the time that a request waits.
"""

from dataclasses import replace

from baton_core.pool.names import Role
from baton_core.pool.routing import RouterSettings
from baton_core.vllm.metrics import Copies, Sample


class CopyMeter:
    """Follows one rank."""

    def __init__(self) -> None:
        self.latest: Copies | None = None  # None if the last scrape failed
        self._counted = Copies()  # the totals that are in the next four
        self._pulled_tokens = 0.0
        self._pull_seconds = 0.0
        self._reloaded_tokens = 0.0
        self._reload_seconds = 0.0

    def complete(self, sample: Sample, copies: Copies, role: Role, settings: RouterSettings) -> Sample:
        """The sample with its figures of transfers and of the tier, once the size of a token is known."""
        self.latest = copies
        token_bytes = _loaded_token_bytes(copies)
        if token_bytes:
            self._count(copies, token_bytes, role, settings)
        else:
            token_bytes = _saved_token_bytes(copies, sample)
        tier_bytes = settings.offload_bytes(role)
        return replace(
            sample,
            offload_capacity_tokens=tier_bytes // token_bytes if tier_bytes and token_bytes else None,
            pulled_tokens=self._pulled_tokens,
            pull_seconds=self._pull_seconds,
            reloaded_tokens=self._reloaded_tokens,
            reload_seconds=self._reload_seconds,
        )

    def _count(self, copies: Copies, token_bytes: float, role: Role, settings: RouterSettings) -> None:
        """Tokens are taken from bytes, since only those are counted at the same moment as the seconds."""
        before = self._counted
        self._counted = copies
        # Workers copy their shares side by side. A pull has as many shares as the larger of its two ends has workers.
        pull_shares = max(settings.prefill_tensor_parallel, settings.decode_tensor_parallel)
        self._pulled_tokens += (copies.pulled_bytes - before.pulled_bytes) / token_bytes
        self._pull_seconds += (copies.pull_seconds - before.pull_seconds) / pull_shares
        self._reloaded_tokens += (copies.reloaded_bytes - before.reloaded_bytes) / token_bytes
        self._reload_seconds += (copies.reload_seconds - before.reload_seconds) / settings.tensor_parallel(role)


def _loaded_token_bytes(copies: Copies) -> float | None:
    # The first count includes loads that failed or are under way, and the second those of any other connector.
    tokens = min(copies.peer_tokens + (copies.host_tokens if copies.reloaded_bytes else 0), copies.loaded_tokens)
    return (copies.pulled_bytes + copies.reloaded_bytes) / tokens if tokens else None


def _saved_token_bytes(copies: Copies, sample: Sample) -> float | None:
    """A rough figure for an engine that has loaded nothing. It saves about as many tokens as it computes."""
    return copies.saved_bytes / sample.computed_prompt_tokens if sample.computed_prompt_tokens else None
