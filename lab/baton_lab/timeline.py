"""Plots a simulated run over time: its load, its engines and its attainment."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from baton_core.errors import InputError
from baton_core.pool.names import ROLES
from baton_core.pool.scheduling import Objectives
from baton_lab.simulator import SimulatedRun

_SUFFIXES = (".svg", ".png", ".pdf")
_BINS = 120
_COLOURS = {"prefill": "#d9730d", "decode": "#2a6fbb"}


def check_plot_path(path: Path) -> None:
    """To be called before a long run, so that it is not wasted."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: a plot's name must end in one of {', '.join(_SUFFIXES)}")


def plot_timeline(run: SimulatedRun, objectives: Objectives, path: Path) -> None:
    """Each request counts at the time when it arrived."""
    check_plot_path(path)
    records = run.records
    minutes = np.array([record.arrived_at for record in records]) / 60
    end = max([1 / 60] + [(record.finished_at or record.arrived_at) / 60 for record in records])
    edges = np.linspace(0, end, _BINS + 1)

    def per_second(weights: list[int]) -> np.ndarray:
        return np.asarray(np.histogram(minutes, edges, weights=weights)[0] / (60 * end / _BINS))

    figure = Figure(figsize=(8, 7.5), layout="constrained")
    load, tokens, engines, attainment = figure.subplots(4, sharex=True)
    rates = per_second([1] * len(records))
    load.stairs(rates, edges, baseline=None, color="#444444")
    load.set(title="Requests per second (simulated)", ylim=(0, None))

    prompts = [record.input_tokens for record in records]
    outputs = [record.output_tokens for record in records]
    tokens.stairs(per_second(prompts), edges, baseline=None, color=_COLOURS["prefill"], label="prompt")
    tokens.stairs(per_second(outputs), edges, baseline=None, color=_COLOURS["decode"], label="output")
    tokens.set(title="Tokens per second", ylim=(0, None))
    tokens.legend(frameon=False)

    changes = [min(seconds / 60, end) for seconds, _ in run.sizes] + [end]
    for role in ROLES:
        counts = [size[role] for _, size in run.sizes]
        if any(counts):
            engines.stairs(counts, changes, baseline=None, color=_COLOURS[role], label=role, linewidth=1.5, alpha=0.8)
            engines.legend(frameon=False)
    engines.set(title="Engines, starting and draining ones included", ylim=(0, None))
    engines.yaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))

    goodput = per_second([int(record.meets(objectives)) for record in records])
    shares = np.divide(goodput, rates, out=np.full(_BINS, np.nan), where=rates > 0)
    attainment.stairs(shares, edges, baseline=None, color="#2e8b57")
    attainment.set(title="Requests that met both objectives", xlabel="minutes", xlim=(0, end), ylim=(0, 1.05))
    attainment.yaxis.set_major_formatter(PercentFormatter(1))

    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    try:
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "baton"}):
            figure.savefig(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
