"""The whole conformance suite, on hosts with uneven and with interleaved ranks."""

import json

import pytest

import launched
from hosts import cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1900)]

PLACES = {"3+2": [0, 0, 0, 1, 1], "interleaved": [0, 1, 2, 0, 1]}
CHECKED_BETWEEN_HOSTS = {"failure.mismatch_default", "failure.message.length"}


@pytest.mark.parametrize("two_levels", ["1", "0"], ids=["on", "off"])
@pytest.mark.parametrize("backend", ["mpi", "torch-gloo", "paddle-gloo"])
@pytest.mark.parametrize("places", PLACES.values(), ids=PLACES)
def test_the_whole_suite_passes(places, backend, two_levels, tmp_path):
    check = ["-m", "anycomm", "check", "--backend", backend, "--json", tmp_path / "check.json"]
    with cluster(max(places) + 1) as hosts:
        lines = [[*line, *check, "--timeout", 90] for line in hosts.job(backend, places)]
        with launched.commands(lines, {"ANYCOMM_TWO_LEVEL": two_levels}) as job:
            assert not any(job.wait(1800)), job.output()
    found = json.loads((tmp_path / "check.json").read_text())
    assert found["complete"]
    assert not [result for result in found["results"] if result["status"] == "failed"]
    passed = {result["case"] for result in found["results"] if result["status"] == "passed"}
    assert passed >= CHECKED_BETWEEN_HOSTS
