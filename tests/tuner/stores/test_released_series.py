"""A series, a capacity study and a reference with speed, as a release stored them. Never rewrite the archive.

It holds what these commands left on the modelled worker, without the reports and MLflow's files:
`measure gates.record=ref tracking.series=nightly out=first`, five more runs of that series, of which the last
three had a slowdown of 1.25, `trend tracking.series=nightly out=trend`, and `capacity CAPACITY out=sized`.
"""

import shutil

import pytest

import servetune as api
from folders import DATA

CAPACITY = ("goodput.ttft_ms=55", "capacity.max_requests=300", "capacity.demand=900", "search.study=sized")


@pytest.fixture
def released(modelled):
    shutil.unpack_archive(DATA / "released/format_2_series.zip")
    return modelled


def test_the_series_opens_whole_and_goes_on(released, servetune, result):
    assert servetune("trend", "tracking.series=nightly", "out=again").code == 0
    assert result("again")["trend"]["runs"] == result("trend")["trend"]["runs"]
    released("measure", "tracking.series=nightly")
    assert servetune("trend", "tracking.series=nightly", "out=later").code == 0
    speeds = [[row["output_tok_s"] for row in api.load(run).trials] for run in ("trend", "later")]
    assert (len(speeds[0]), speeds[1][:-1]) == (6, speeds[0])


def test_the_reference_gates_speed(released, result):
    released.set(slowdown=1.25)
    released("measure", "gates.reference=ref", "gates.max_throughput_drop=0.03", "out=slow", code=3)
    assert result("slow")["gates"][0]["speed"]["reference_runs"] == 3


def test_the_capacity_resumes_and_every_result_opens(released, servetune, result):
    released("capacity", *CAPACITY, "out=again")
    stored, resumed = (result(run)["capacity"] for run in ("sized", "again"))
    assert resumed["curve"] == stored["curve"]
    assert stored["low"] < resumed["rate"] < stored["high"]
    # The rate is estimated anew from the stored runs, so only the last pass, at that rate, is measured.
    assert released.calls("offer") == [[pytest.approx(resumed["rate"]), 24, 0]]
    for run in ("first", "sized", "trend"):
        assert servetune("report", f"report.from={run}").code == 0
        assert api.load(run).passed
