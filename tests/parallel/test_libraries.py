"""The trainers that are too heavy for CI. They need the extra `libraries`."""

import importlib.util

import pytest

from tests.harness import require
from tests.parallel.test_with_workers import ENVIRONMENT, SCRIPT, passed

PATIENCE = 3600
pytestmark = [pytest.mark.slow, pytest.mark.timeout(PATIENCE + 60)]


@pytest.mark.parametrize("shares", ["even", "auto"])
def test_trainers_of_other_libraries_across_hosts(lab, lan, shares):
    require(importlib.util.find_spec("trl"), "needs pip install -e '.[libraries]'")
    hosts, environment = lan(2, "1gbit").hosts, ENVIRONMENT | {"REAL_SIZE": "1" * (shares == "auto")}
    options = ["--min-workers", 1, "--shares", shares]
    server = lab.parallel_server(SCRIPT, shares, "libraries", options=options, host=hosts[0], env=environment)
    server.wait_for("--trust", PATIENCE)
    lab.bare_worker(server, host=hosts[1], env=environment)
    print(*(line for line in server.finish(PATIENCE).splitlines() if "calls spread" in line), sep="\n")
    assert passed(lab, server)
