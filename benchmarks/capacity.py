"""The capacity of `latency`, and of the best baseline, on 8 simulated engines.

    python -m benchmarks.capacity TRACES

With the first seed, every setup is tried: each policy on an aggregated pool and at all seven splits, and a baseline
both with and without its conditional disaggregation. A setup takes the lead if it keeps up 2% more than the leader.
Where a run repeats the requests three times or more, a setup is dropped sooner if 20% are late when played once.
With the other seeds, the winner is measured again, and so are the two setups that came nearest, if any was near.

Finished rows are kept in benchmarks/results/capacity.json, so a stopped run carries on where it was. Pass --redo to
measure again. The table and the plot in docs/results.md are rewritten at the end.
"""

import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from baton_core.pool.spec import InferencePool
from baton_lab.engine.cache import KVCache
from baton_lab.results import Record
from baton_lab.simulator import Capacity, capacity, simulate
from baton_lab.simulator.sustained import SUSTAINED_SECONDS, sustain
from baton_lab.simulator.work import estimate_work
from baton_lab.timing import load_profile
from baton_lab.workloads import BLOCK_TOKENS, Request, at_rate
from benchmarks.capacity_report import BASELINE, BOUND, LATENCY, write_report
from benchmarks.scenarios import BASELINES, CONDITIONAL_BASELINES, ENGINES, SCENARIOS, SEEDS, Guess, Scenario

RESULTS = Path(__file__).with_name("results") / "capacity.json"
_TOLERANCE = 0.02
_RUNNERS_UP = 2
_HOPELESS_SHARE = 0.2
_NEAR = 0.4  # of a run 2% above the leader's rate, which a setup must get through to be a runner-up


class Setup(NamedTuple):
    policy: str
    prefill: int
    disaggregate: str = "auto"


def setups(policies: Sequence[str], likely: Guess) -> list[Setup]:
    """The likeliest come first, since a setup that cannot beat the leader costs only part of one run."""
    every = [Setup(policy, prefill) for policy in policies for prefill in range(ENGINES)]
    every += [
        each._replace(disaggregate="always") for each in every if each.prefill and each.policy in CONDITIONAL_BASELINES
    ]
    return sorted(every, key=lambda each: (each.policy != likely.policy, abs(each.prefill - likely.prefill)))


class Contest:
    """Finds the best of some setups, with one seed."""

    def __init__(self, scenario: Scenario, requests: list[Request], seed: int, guess: float) -> None:
        self._scenario = scenario
        self._requests = requests
        self._profile = load_profile(scenario.profile)
        self._seed = seed
        self._guess = guess
        self._leader: tuple[Setup, Capacity] | None = None
        self._nearness: dict[Setup, float] = {}

    def enter(self, setup: Setup) -> None:
        pool = self._scenario.pool(setup.prefill, policy=setup.policy, disaggregate=setup.disaggregate)
        played = (pool, self._requests, self._profile)
        if self._leader is None:
            found = capacity(*played, seed=self._seed, guess=self._guess, tolerance=_TOLERANCE)
            self._leader = (setup, found) if found else None
            return
        leader, best = self._leader
        rate = best.rate * (1 + _TOLERANCE)
        if self._is_hopeless(pool, rate):
            return
        trial = sustain(*played, rate, seed=self._seed)
        if trial.failure:
            self._nearness[setup] = trial.summary.requests / (trial.rate * trial.window.seconds)
            return
        higher = capacity(*played, seed=self._seed, at_least=trial.rate * (1 + _TOLERANCE), tolerance=_TOLERANCE)
        found = higher or Capacity(trial.rate, trial.run, trial.summary)
        self._leader = (setup, found)
        self._nearness[leader] = 1
        if found.rate > best.rate * (1 + 4 * _TOLERANCE):
            self._nearness.clear()

    def finalists(self) -> list[Setup]:
        near = [setup for setup, nearness in self._nearness.items() if nearness >= _NEAR]
        near.sort(key=self._nearness.__getitem__, reverse=True)
        return [self._result()[0], *near[:_RUNNERS_UP]]

    def figures(self) -> dict[str, Any]:
        setup, found = self._result()
        summary = found.summary
        assert summary.ttft_seconds
        assert summary.gap_seconds
        figures = {
            "rate": found.rate,
            "attainment": summary.attainment,
            "ttft_p99_seconds": summary.ttft_seconds.p99,
            "ttft_max_seconds": summary.ttft_seconds.max,
            "gap_p99_seconds": summary.gap_seconds.p99,
            "cache_hit_ratio": summary.cache_hit_ratio or 0,
            "handoff_share": found.run.handoff_share,
        }
        return setup._asdict() | {name: round(value, 4) for name, value in figures.items()}

    def _is_hopeless(self, pool: InferencePool, rate: float) -> bool:
        """Playing the requests just once, on a pool that begins empty, is an easier test and a far cheaper one."""
        if len(self._requests) > rate * SUSTAINED_SECONDS / 3:
            return False
        late = 0

        def too_many_late(record: Record) -> bool:
            nonlocal late
            late += not record.meets(pool.spec.objectives)
            return late > _HOPELESS_SHARE * len(self._requests)

        once = at_rate(self._requests, rate)
        return simulate(pool, once, self._profile, seed=self._seed, give_up=too_many_late).gave_up

    def _result(self) -> tuple[Setup, Capacity]:
        if self._leader is None:
            raise click.ClickException(f"{self._scenario.name}: no setup meets the objectives at any rate")
        return self._leader


def measure(scenario: Scenario, entrants: list[Setup], traces: Path, guess: float) -> list[dict[str, Any]]:
    """The winner's figures for each seed."""
    row = []
    for seed in range(SEEDS):
        contest = Contest(scenario, scenario.requests(traces, half=1, seed=seed), seed, guess)
        for setup in entrants:
            click.echo(f"  trying {setup}", err=True)
            contest.enter(setup)
        row.append(contest.figures())
        guess = row[-1]["rate"]
        if not seed:
            entrants = contest.finalists()
        click.echo(f"{scenario.name}, seed {seed}: {row[-1]}", err=True)
    return row


def shared_cache_rate(scenario: Scenario, requests: list[Request]) -> float:
    """The rate that would keep every engine busy with full batches, if all their KV cache were one."""
    profile = load_profile(scenario.profile)
    cache = KVCache(ENGINES * profile.kv_tokens, BLOCK_TOKENS)
    cached_tokens = []
    for request in requests:
        blocks = request.blocks()
        cached, _ = cache.match(blocks)
        cached_tokens.append(cached * BLOCK_TOKENS)
        cache.allocate(request.input_tokens, blocks)
        cache.free(request.input_tokens, blocks)
    return ENGINES / estimate_work(requests, profile, scenario.pool(0).spec.objectives, cached_tokens).seconds


def _read() -> dict[str, dict[str, Any]]:
    return dict(json.loads(RESULTS.read_text())["scenarios"]) if RESULTS.exists() else {}


def _keep(scenario: Scenario, name: str, row: object) -> None:
    results = _read()
    results.setdefault(scenario.name, {})[name] = row
    RESULTS.write_text(json.dumps({"formatVersion": 2, "scenarios": results}, indent=1) + "\n")


@click.command(help=__doc__)
@click.argument("traces", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--scenario", "names", multiple=True, type=click.Choice([each.name for each in SCENARIOS]))
@click.option("--row", "wanted", type=click.Choice([BASELINE, LATENCY]), help="Only this one.")
@click.option("--redo", is_flag=True, help="Measure rows again although they are kept.")
def main(traces: Path, names: tuple[str, ...], wanted: str | None, redo: bool) -> None:
    gc.set_threshold(200_000)  # the collector would otherwise walk the trace again and again
    by_name = {scenario.name: scenario for scenario in SCENARIOS}
    for scenario in [by_name[name] for name in names or by_name]:
        for name in [wanted] if wanted else [BASELINE, LATENCY]:
            kept = _read().get(scenario.name, {})
            if name in kept and not redo:
                continue
            guess = scenario.likely_baseline if name == BASELINE else scenario.likely_latency
            entrants = setups(BASELINES if name == BASELINE else ["latency"], guess)
            _keep(scenario, name, measure(scenario, entrants, traces, guess.rate))
            _keep(scenario, BOUND, round(shared_cache_rate(scenario, scenario.requests(traces, half=1)), 4))
    write_report(_read())


if __name__ == "__main__":
    main()
