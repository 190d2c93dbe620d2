"""Windows' Python and torch under Wine, alone and beside Linux. `scripts/test-wine` runs these."""

import os
import platform
import re
import subprocess

import pytest
import torch

from testbed.wine import PATIENCE_SECONDS, Wine
from tests.cases import Large, assert_matches_reference
from tests.harness import ROOT, available
from tests.systems import jobs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * PATIENCE_SECONDS), pytest.mark.xdist_group("wine")]
servers = pytest.mark.parametrize("server_on", ["Linux", "Windows"])


def output_of(command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=2 * PATIENCE_SECONDS)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wine():
    python = os.environ.get("WINE_PYTHON", platform.python_version().rpartition(".")[0])
    with available():
        wine = Wine(ROOT / ".wine", python, os.environ.get("WINE_TORCH", torch.__version__.partition("+")[0]))
    try:
        output_of(wine.script("test.cmd", "--version"))
        yield wine
    finally:
        wine.close()


def test_the_demo_command(wine):
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output_of(wine.script("demo.cmd")))[1]) > 93


def test_the_test_command(wine):
    print(output := output_of(wine.script("test.cmd", "-q", "--tb=short")))
    # Wine can give status 0 for a process that was killed.
    assert re.search(r"(?m)^\d+ passed", output)


@servers
def test_join_across_systems(lab, wine, server_on):
    """Each has its own copy of the script, with its own line ends."""
    script, case = Large.argv()
    linux, windows = (script, False), (wine.clone / script.relative_to(ROOT), wine.python)
    (servers_script, serving), (workers_script, working) = (linux, windows)[:: 1 if server_on == "Linux" else -1]
    server = lab.server(servers_script, case, exec=serving)
    worker = lab.worker(server, workers_script, case, exec=working)
    output = server.finish() + worker.finish()
    assert_matches_reference(lab, Large)
    assert "differ" not in output


@servers
def test_a_bare_worker_across_systems(lab, wine, server_on):
    """It is started as the server prints it, so it stays for the next run."""
    serving, working = (False, wine.python) if server_on == "Linux" else (wine.python, False)
    *options, script = jobs.parallel_script(lab)
    server = lab.parallel_server(script, options=["--min-workers", 1, *options], exec=serving)
    worker = lab.bare_worker(server, once=False, exec=working)
    server.finish()
    jobs.assert_spread_and_exact(lab, workers=1)
    worker.wait_for("Waiting for the next one")
