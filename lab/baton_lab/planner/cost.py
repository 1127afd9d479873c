"""What a deployment's GPUs cost."""

from baton_core.schema import Schema
from baton_lab.planner.candidate import Candidate


class Cost(Schema):
    """In the currency of the price, at the rate that was simulated."""

    per_hour: float
    per_million_output_tokens: float
    per_million_tokens: float
    """Prompt tokens count too, cached or not."""


def cost_of(candidate: Candidate, price_per_gpu_hour: float) -> Cost:
    summary = candidate.summary
    assert summary
    per_hour = price_per_gpu_hour * candidate.deployment.gpus
    per_million_requests = 1e6 * per_hour / (3600 * candidate.rate)
    # A large pool's summary is its stand-in's, so only the tokens of a request are taken from it.
    output_tokens = summary.output_tokens_per_second / summary.requests_per_second
    input_tokens = summary.input_tokens_per_second / summary.requests_per_second
    return Cost(
        per_hour=per_hour,
        per_million_output_tokens=per_million_requests / output_tokens,
        per_million_tokens=per_million_requests / (input_tokens + output_tokens),
    )
