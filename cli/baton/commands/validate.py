"""`baton validate`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from baton_core.pool.spec import PoolSpec


@click.command(short_help="Check pool manifests, with no cluster.")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
def command(files: tuple[Path, ...]) -> None:
    """Check pool manifests by the API server's rules, with no cluster.

    The exit status is 1 if any is refused. Warnings do not change it.
    """
    from baton.terminal.printing import print_warnings
    from baton_core.errors import InputError
    from baton_core.pool.rules import warnings
    from baton_core.pool.spec import load_pools

    refused = False
    for file in files:
        try:
            pools = load_pools(file)
        except InputError as error:
            click.echo(f"Error: {error}", err=True)
            refused = True
            continue
        for pool in pools:
            print_warnings(f"{file}: {warning}" for warning in warnings(pool))
            click.echo(f"{file}: pool {pool.metadata.name} is valid ({_summary(pool.spec)})")
    if refused:
        raise SystemExit(1)


def _summary(spec: "PoolSpec") -> str:
    size = " and ".join(f"{spec.counts()[role]} {role}" for role in spec.roles)
    if spec.engine.simulate:
        return f"engines: {size}; simulated"
    if spec.engine.device == "CPU":
        return f"engines: {size}; on CPUs"
    return f"engines: {size}; GPUs: {spec.gpus}"
