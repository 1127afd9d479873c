"""`baton profile`."""

import os
import re
from pathlib import Path
from typing import Any

import click

_FILE = click.Path(dir_okay=False, path_type=Path)
_COUNT = click.IntRange(1)
_POOR_ERROR = 0.15
_ASSUMED_KV_BYTES_PER_TOKEN = 131_072


@click.command(short_help="Fit a timing profile to a live engine or to a CSV.")
@click.argument("source", metavar="URL|CSV")
@click.option("-o", "--output", type=_FILE, metavar="FILE", help="Write the profile here instead of printing it.")
@click.option("--timings", "timings_file", type=_FILE, metavar="FILE", help="Also save the timings, as CSV.")
@click.option("--max-length", type=_COUNT, metavar="N", help="The longest prompt to time.  [default: 32768]")
@click.option("--model", metavar="NAME", help="The model's name, for `baton plan`.  [default: the engine's]")
@click.option("--gpus", type=_COUNT, metavar="N", help="The engine's tensor parallelism.  [default: 1]")
@click.option("--max-batched-tokens", type=_COUNT, default=8192, metavar="N", help="The engine's limit for one step.")
@click.option("--max-sequences", type=_COUNT, metavar="N", help="Its largest batch.  [default: as found, or 1024]")
@click.option("--kv-tokens", type=click.IntRange(64), metavar="N", help="Its KV capacity. Needed with a CSV.")
@click.option(
    "--kv-bytes-per-token",
    type=_COUNT,
    metavar="N",
    help="2 x layers x KV heads x head size x bytes per value.  [default: from the engine's past transfers]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the profile and its errors as JSON.")
def command(
    source: str, output: Path | None, timings_file: Path | None, max_length: int | None, as_json: bool, **given: Any
) -> None:
    """Fit a timing profile for `baton simulate` and `baton plan`, and report its error on held-out timings.

    URL is one idle vLLM engine, not a router. Its API key is read from BATON_ENGINE_KEY. A CSV has the columns
    input_tokens, output_tokens, concurrency, ttft_ms and tpot_ms.

    \b
    baton profile http://localhost:8200 --gpus 2 -o h100-tp2.yaml
    baton profile timings.csv --kv-tokens 490000 --kv-bytes-per-token 327680 -o h100-tp4.yaml
    """
    import uvloop

    from baton.outputs import check_writable, write_text
    from baton.terminal.printing import print_json, print_warnings
    from baton.terminal.progress import TerminalProgress
    from baton_core.documents import to_yaml
    from baton_lab.load import Target
    from baton_lab.profiling.fit import fit
    from baton_lab.profiling.live import Measurements, measure
    from baton_lab.profiling.timings import read_timings, to_csv
    from baton_lab.timing import Profile

    taken = {Path(source).resolve()}
    for path in filter(None, (timings_file, output)):
        check_writable(path)
        if path.resolve() in taken:
            raise click.UsageError(f"writing {path} would overwrite the timings")
        taken.add(path.resolve())
    is_live = re.match(r"\w+://|[\w.-]+:\d+", source) is not None
    if is_live:
        target = Target(source, api_key=os.environ.get("BATON_ENGINE_KEY", "").strip() or None)
        with TerminalProgress() as progress:
            measured = uvloop.run(measure(target, progress, max_length))
    else:
        measured = Measurements(read_timings(Path(source)))
    if timings_file:
        write_text(timings_file, to_csv(measured.timings))
    facts = measured.facts | {name: value for name, value in given.items() if value is not None}
    if "kv_tokens" not in facts:
        raise click.UsageError("timings do not show the KV capacity: give --kv-tokens, as vLLM logs it at start-up")
    fitted = fit(measured.timings, facts["max_batched_tokens"])

    warnings = []
    if "kv_bytes_per_token" not in facts:
        facts["kv_bytes_per_token"] = _ASSUMED_KV_BYTES_PER_TOKEN
        warnings.append("Transfer times assume Llama 3.1 8B's 128 KiB a token. Set kvBytesPerToken to this model's.")
    if max(fitted.prefill_error, fitted.decode_error) > _POOR_ERROR:
        warnings.append("The fit is poor. Check that nothing else used the machine, and --max-batched-tokens.")
    errors = (
        f"Held-out error: {fitted.prefill_error:.1%} on prefill ({fitted.prefill_points} points) "
        f"and {fitted.decode_error:.1%} on decode ({fitted.decode_points} points)."
    )
    profile = Profile(
        format_version=1,
        name=output.stem if output else "measured",
        source=f"Fitted by `baton profile` to {'a live engine' if is_live else 'a file of timings'}. {errors}",
        step=fitted.step,
        request_ms=fitted.request_ms,
        **facts,
    ).model_dump(mode="json", exclude_none=True)

    if output:
        write_text(output, to_yaml(profile))
    if as_json:
        held_out = {"prefill": fitted.prefill_error, "decode": fitted.decode_error}
        print_json({"profile": profile, "heldOutError": held_out, "warnings": warnings})
    else:
        click.echo(f"{errors}\nWrote {output}" if output else to_yaml(profile).rstrip())
    print_warnings(warnings)
