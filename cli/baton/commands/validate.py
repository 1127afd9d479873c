"""`baton validate`."""

from pathlib import Path

import click


@click.command(short_help="Check pool manifests, with no cluster.")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
def command(files: tuple[Path, ...]) -> None:
    """Check pool manifests by the API server's rules, with no cluster.

    The exit status is 1 if any is refused. Warnings do not change it.
    """
    from baton_core.errors import InputError
    from baton_core.pool import load_pools
    from baton_core.rules import warnings

    refused = False
    for file in files:
        try:
            pools = load_pools(file)
        except InputError as error:
            click.echo(f"Error: {error}", err=True)
            refused = True
            continue
        for pool in pools:
            for warning in warnings(pool):
                click.echo(f"Warning: {file}: {warning}", err=True)
            spec, counts = pool.spec, pool.spec.counts()
            size = " and ".join(f"{counts[role]} {role}" for role in spec.roles)
            hardware = f"GPUs: {spec.gpus}"
            if spec.engine.simulate or spec.engine.device == "CPU":
                hardware = "simulated" if spec.engine.simulate else "on CPUs"
            click.echo(f"{file}: pool {pool.metadata.name} is valid (engines: {size}; {hardware})")
    if refused:
        raise SystemExit(1)
