"""`baton status`."""

import click

from baton.options import target_options, time_option


@click.command(short_help="Show each engine's load, and the bottleneck.")
@target_options
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date until Ctrl-C. With --json, a line each time.")
@time_option("--interval", default="3s", help="The time between two readings.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def command(
    target: str | None, namespace: str | None, context: str | None, as_json: bool, watch: bool, interval: float
) -> None:
    """Show each engine's load, then which side is the bottleneck and what to change.

    Name a POOL in a cluster, or leave it out if the namespace has only one. For a local pool, give its router's
    ADMIN_URL, such as http://127.0.0.1:9000.

    The exit status is 1 if the pool cannot be read or has no engine ready.
    """
    import asyncio
    import contextlib

    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    from baton.diagnosis.bottleneck import find_bottleneck
    from baton.diagnosis.sites import open_site
    from baton.diagnosis.status import follow
    from baton.diagnosis.views import status_document, status_view
    from baton.terminal.printing import print_json
    from baton_core.errors import BatonError

    console = Console(highlight=False)
    in_place = watch and console.is_terminal and not as_json

    async def show(live: Live) -> bool:
        async with open_site(target, namespace, context) as site, contextlib.aclosing(follow(site, interval)) as loads:
            async for load in loads:
                if isinstance(load, BatonError):
                    if not watch:
                        raise load
                    (live.update if live.is_started else live.console.print)(Text(str(load), style="red"))
                    continue
                verdict = find_bottleneck(load)
                if in_place:
                    live.update(status_view(site.title, load, verdict, live=True))
                    continue
                live.stop()
                if as_json:
                    print_json(status_document(site.title, load, verdict), one_line=watch)
                else:
                    console.print(status_view(site.title, load, verdict))
                if not watch:
                    break
            return verdict.bottleneck != "engines"

    live = Live(Spinner("dots", "Measuring"), console=console if in_place else Console(stderr=True))
    live.transient = not in_place
    with contextlib.suppress(*[KeyboardInterrupt] * watch), live:
        if not asyncio.run(show(live)):
            raise SystemExit(1)
