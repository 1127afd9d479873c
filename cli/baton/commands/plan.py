"""`baton plan`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from baton.options import objective_options, objectives_from, workload_options

if TYPE_CHECKING:
    from baton_lab.planner import Topology
    from baton_lab.workloads import Workload


@click.command(short_help="Find the split of GPUs that serves a workload best.")
@click.option("--gpus", type=click.IntRange(1), metavar="N", help="Find the most traffic that these GPUs can serve.")
@click.option("--rate", type=float, metavar="N", help="Find the fewest GPUs that serve this many requests a second.")
@click.option(
    "--concurrency",
    "users",
    type=click.IntRange(1),
    metavar="N",
    help="Find the fewest GPUs that serve this many users or, with --gpus, the split that serves them best.",
)
@workload_options(without=("rate", "concurrency"))
@objective_options
@click.option(
    "--profile",
    "profile_names",
    multiple=True,
    metavar="NAME|FILE",
    help="A timing profile. Give several to choose among them.  [default: h200-llama-8b]",
)
@click.option(
    "--topology",
    type=click.Choice(["Disaggregated", "Aggregated"], case_sensitive=False),
    help="Search only this one.  [default: both]",
)
@click.option("--kv-offload", metavar="SIZE", help="Give each engine a KV tier in CPU memory, such as 256Gi.")
@click.option("--model", metavar="NAME", help="The model in the manifest.  [default: the profile's]")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write the pool's manifest here instead of printing it.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def command(
    gpus: int | None,
    rate: float | None,
    users: int | None,
    workload: "Workload",
    ttft: str | None,
    tpot: str | None,
    profile_names: tuple[str, ...],
    topology: "Topology | None",
    kv_offload: str | None,
    model: str | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Search splits of prefill and decode engines, and aggregated serving, in the simulator.

    It says which wins and by how much, and writes its manifest. The exit status is 1 if none meets the objectives.
    A capacity is a rate that the pool keeps up for ten simulated minutes.

    \b
    baton plan --trace trace.jsonl.gz --gpus 8 --ttft 3s --tpot 50ms -o pool.yaml
    baton plan --workload agent --rate 40 --profile tp2.yaml --profile tp4.yaml
    baton plan --workload coding-agent --concurrency 100 --duration 30m --ttft 10s
    """
    from baton.outputs import check_writable, write_text
    from baton.terminal.plan import manifest_text, print_plan
    from baton.terminal.progress import TerminalProgress
    from baton_lab.planner import TOPOLOGIES, Candidate, plan
    from baton_lab.timing import DEFAULT_PROFILE, load_profile

    if rate is not None and not 0 < rate < math.inf:
        raise click.BadParameter("must be above zero", param_hint="--rate")
    if users and rate:
        raise click.UsageError("give --rate or --concurrency, not both")
    if not (gpus or users):
        rate = rate or workload.rate
        users = None if rate else workload.concurrency
    if not users and bool(gpus) == bool(rate):
        raise click.UsageError("give either --gpus or --rate, or --concurrency")
    objectives = objectives_from(ttft, tpot)
    profiles = [load_profile(name) for name in profile_names or [DEFAULT_PROFILE]]
    for profile in profiles:
        if not (model or profile.model):
            raise click.UsageError(f"the profile {profile.name} names no model, so give --model")
        Candidate(profile, 0, 1, kv_offload).pool(objectives, model)  # refuses a bad name or size before the search
    if output:
        check_writable(output)

    with TerminalProgress() as progress:
        topologies = [topology] if topology else TOPOLOGIES
        found = plan(
            workload,
            objectives,
            profiles,
            gpus=gpus,
            rate=rate,
            users=users,
            topologies=topologies,
            kv_offload=kv_offload,
            progress=progress,
        )
    pool = found.best.pool(objectives, model)
    if output:
        write_text(output, manifest_text(found, pool))
    print_plan(found, pool, output, compared=not topology, as_json=as_json)
