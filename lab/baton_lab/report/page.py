"""The report: one HTML file that needs no network."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from baton_core.schema import format_duration
from baton_lab.measurement import Point, Results, describe
from baton_lab.report.charts import WIDTH, Axis, Chart, Dot, Line
from baton_lab.results import Summary, format_number, format_seconds

_LATENCIES = {
    "ttft_seconds": "Time to first token",
    "tpot_seconds": "Time per output token",
    "e2e_seconds": "End-to-end time",
}
_MOST_CURVES = 8

Series = dict[str, list[Point]]


@dataclass(frozen=True)
class _Section:
    """The points that had the same prompts and answers, since only those can be compared."""

    title: str
    points: list[Point]
    series: list[str]
    frontier: list[Point]
    best: Point | None
    charts: list[Chart]
    curve_names: list[str]
    curves: list[Chart]


def render(results: Results) -> str:
    sections = [_section(title, points) for title, points in _grouped(results.points, _traffic).items()]
    return _template().render(results=results, sections=sections, workload=_shared_workload(results.points)).lstrip()


def frontier(points: Sequence[Point]) -> list[Point]:
    """The points that no other beats on both speed per user and throughput per GPU, fastest first."""
    best: list[Point] = []
    throughput_to_beat = 0.0
    for point in sorted(points, key=lambda point: (_speed(point), _throughput(point)), reverse=True):
        if point.summary and not point.summary.failed and _throughput(point) > throughput_to_beat:
            best.append(point)
            throughput_to_beat = _throughput(point)
    return best


def best_within_objectives(points: Sequence[Point]) -> Point | None:
    """The point with the most throughput per GPU among those that keep to the capacity rule."""
    within = [point for point in points if point.summary and point.summary.within_capacity]
    return max(within, key=_throughput, default=None)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "seconds": format_seconds,
        "duration": format_duration,
        "number": format_number,
        "describe": describe,
    }
    return environment.get_template("page.html")


def _shared_workload(points: Sequence[Point]) -> str:
    """The workload's settings that every point has."""
    settings = []
    for point in points:
        workload = point.workload
        lengths = {} if workload.trace else workload.model_dump(include={"input_tokens", "output_tokens"})
        settings.append(lengths | workload.model_dump(mode="json", exclude_defaults=True))
    first = settings[0] if settings else {}
    return describe({name: value for name, value in first.items() if all(each.get(name) == value for each in settings)})


def _traffic(point: Point) -> str:
    return describe(point.traffic)


def _grouped(points: Sequence[Point], key: Callable[[Point], str]) -> Series:
    groups: Series = {}
    for point in points:
        groups.setdefault(key(point), []).append(point)
    return groups


def _speed(point: Point) -> float:
    return point.tokens_per_second_per_user or 0


def _throughput(point: Point) -> float:
    return point.summary.output_tokens_per_second / (point.gpus or 1) if point.summary else 0


def _load(point: Point) -> float:
    return point.workload.concurrency or point.workload.rate or 0


def _section(title: str, points: list[Point]) -> _Section:
    measured = [point for point in points if point.summary and not point.error]
    leaders = frontier(measured)
    series = _grouped(sorted(measured, key=_load), lambda point: describe(point.deployment))
    # There are only so many colours, and the deployments on the frontier get them first.
    if len(series) > _MOST_CURVES:
        series = dict(sorted(series.items(), key=lambda item: not any(point in leaders for point in item[1])))
    charts = [_frontier_chart(series, leaders)] if len(measured) > 1 else []
    # Users and requests per second cannot share an axis.
    is_one_kind = len({bool(point.workload.concurrency) for point in measured}) == 1
    if is_one_kind and len({_load(point) for point in measured}) > 1:
        charts += _load_charts(series)
    shown = measured
    if len(points) > _MOST_CURVES:
        stride = len(leaders) // _MOST_CURVES + 1
        shown = leaders[::stride]
    return _Section(
        title=title,
        points=points,
        series=list(series),
        frontier=leaders,
        best=best_within_objectives(measured),
        charts=charts,
        curve_names=[point.model_copy(update={"traffic": {}}).name for point in shown],
        curves=list(_curve_charts(shown)),
    )


def _frontier_chart(series: Series, leaders: list[Point]) -> Chart:
    points = [point for members in series.values() for point in members]
    unit = "output tokens/s per GPU" if points[0].gpus else "output tokens/s"

    def dot(point: Point) -> Dot:
        speed = _speed(point)
        throughput = _throughput(point)
        tip = f"{point.name}\n{format_number(throughput)} {unit}\n{format_number(speed)} tokens/s per user"
        return Dot(speed, throughput, tip, hollow=not (point.summary and point.summary.within_capacity))

    lines = [Line([dot(point) for point in members], index) for index, members in enumerate(series.values())]
    return Chart(
        "Throughput against speed per user",
        "Up and to the right is better. The band is the frontier, which no point beats on both. At a hollow point, "
        "under 90% of requests met the objectives, a TTFT was over ten times its objective, or a request failed.",
        Axis("tokens/s per user", [_speed(point) for point in points], _tick),
        Axis(unit, [_throughput(point) for point in points], _tick),
        [Line([dot(point) for point in leaders], None), *lines],
        width=2 * WIDTH,
        height=400,
    )


def _load_charts(series: Series) -> Iterator[Chart]:
    points = [point for members in series.values() for point in members]
    title = "concurrent users" if points[0].workload.concurrency else "offered requests/s"
    x = Axis(title, [_load(point) for point in points], _tick, may_be_log=True, tick_values=True)

    def lines(figure: Callable[[Summary], float | None], text: Callable[[float], str], dashed: bool) -> list[Line]:
        def dots(members: list[Point]) -> Iterator[Dot]:
            for point in members:
                value = figure(point.summary) if point.summary else None
                if value is not None:
                    yield Dot(_load(point), value, f"{point.name}\n{text(value)}")

        return [Line(list(dots(members)), index, dashed) for index, members in enumerate(series.values())]

    def latency(field: str, percentile: str) -> list[Line]:
        return lines(
            lambda summary: getattr(getattr(summary, field), percentile, None),
            lambda value: f"{percentile} {format_seconds(value)}",
            dashed=percentile == "p99",
        )

    for field, name in _LATENCIES.items():
        both = latency(field, "p50") + latency(field, "p99")
        yield from _latency_chart(name, "Solid is p50, dashed p99.", x, both, field, points)
    goodput = lines(lambda summary: summary.goodput_per_second, lambda value: f"{format_number(value)}/s", False)
    y = Axis("requests/s", [dot.y for line in goodput for dot in line.dots], _tick)
    yield Chart("Goodput", "Requests per second that met both objectives.", x, y, goodput)


def _curve_charts(points: list[Point]) -> Iterator[Chart]:
    x = Axis("percentile", [0, 100], _tick)
    for field, name in _LATENCIES.items():
        lines = []
        for index, point in enumerate(points):
            if point.curves:
                pairs = zip(point.curves.percents, getattr(point.curves, field), strict=False)
                lines.append(Line([Dot(percent, seconds) for percent, seconds in pairs], index))
        yield from _latency_chart(name, "", x, lines, field, points)


def _latency_chart(
    name: str, note: str, x: Axis, lines: list[Line], field: str, points: list[Point]
) -> Iterator[Chart]:
    """No chart where nothing was timed, as with TTFT when replies are not streamed."""
    values = [dot.y for line in lines for dot in line.dots]
    if not values or not points[0].summary:
        return
    objective = getattr(points[0].summary.objectives, field.removesuffix("_seconds"), None)
    if objective is not None and not min(values) / 3 <= objective <= max(values) * 2:
        objective = None  # too far off to be worth the room
    y = Axis("time", [*values, objective or values[0]], _seconds_tick, may_be_log=True)
    yield Chart(name, note, x, y, lines, objective)


def _tick(value: float) -> str:
    return f"{value:,.6g}"


def _seconds_tick(seconds: float) -> str:
    return f"{seconds * 1000:.4g} ms" if 0 < seconds < 1 else f"{seconds:,.4g} s"
