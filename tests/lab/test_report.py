import csv
import re

from baton_core.pool.scheduling import Objectives
from baton_lab.measurement import Point, Results
from baton_lab.report.files import write_requests, write_results
from baton_lab.report.page import best_within_objectives, frontier, render
from baton_lab.results import Record, Run
from baton_lab.workloads import Workload

HOSTILE = '=1+1 <script>alert("x")</script>'


def measured(users, tpot, gpus=1, errors=(), **fields):
    records = [Record(0, 10, 11, 0.1, 0.1 + 10 * tpot)] * users + [Record(0, 10, error=error) for error in errors]
    point = Point(workload=Workload(concurrency=users), gpus=gpus, **fields)
    return point.measured([Run(records)], Objectives()), [Run(records)]


def results(*points):
    return Results(command="sweep", model=HOSTILE, where=HOSTILE, points=points)


def test_the_frontier_leaves_out_points_that_are_beaten_or_had_failures():
    fast, middle, slow = measured(1, 0.01)[0], measured(8, 0.04)[0], measured(64, 0.1)[0]
    wasteful, failing = measured(8, 0.04, gpus=2)[0], measured(99, 0.005, errors=["cut"])[0]
    points = [slow, wasteful, failing, fast, middle]
    assert frontier(points) == [fast, middle, slow]
    assert best_within_objectives(points) == middle


def test_the_page_draws_every_chart_and_fetches_nothing():
    page = render(results(*(measured(users, users / 1000)[0] for users in (1, 8, 64))))
    latencies = ["Time to first token", "Time per output token", "End-to-end time"]
    titles = ["Throughput against speed per user", *latencies, "Goodput", *latencies]
    assert re.findall(r'<svg [^>]*aria-label="([^"]*)"', page) == titles
    assert re.findall(r'(?:src|href)="([^"]*)"|url\(|@import', page) == ["data:,"]


def test_workloads_with_other_lengths_get_frontiers_of_their_own():
    page = render(results(*(measured(users, 0.01, traffic={"inputTokens": n})[0] for n in (1, 2) for users in (1, 2))))
    assert page.count('class="frontier"') == page.count("★") == 2


def test_users_text_stays_text_in_the_page_and_in_cells(tmp_path):
    point, runs = measured(1, 0.01, errors=[HOSTILE], deployment={"model.name": HOSTILE}, traffic={"trace": HOSTILE})
    saved = results(point, Point(workload=Workload(), error=HOSTILE))
    write_results(tmp_path, saved)
    write_requests(tmp_path, [(point, runs)], Objectives())
    assert "<script>alert" not in (tmp_path / "report.html").read_text(encoding="utf-8")
    first, second = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    _, failed = csv.DictReader((tmp_path / "requests.csv").read_text().splitlines())
    assert first["model.name"] == second["error"] == failed["error"] == f"'{HOSTILE}"
    assert Results.model_validate_json((tmp_path / "results.json").read_text()) == saved


def test_the_json_keeps_its_names():
    [point] = results(measured(1, 0.01)[0]).model_dump()["points"]
    assert " ".join(point["summary"]) == (
        "objectives requests failed errors durationSeconds attainment requestsPerSecond goodputPerSecond "
        "inputTokensPerSecond outputTokensPerSecond cacheHitRatio ttftSeconds tpotSeconds e2eSeconds gapSeconds"
    )
    assert " ".join(point["curves"]) == "percents ttftSeconds tpotSeconds e2eSeconds"
