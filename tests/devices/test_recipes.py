"""Mixed precision, cuDNN, streams, the compiler and the trainers, which only a real GPU can show."""

import json

import pytest

from tests.harness import ROOT
from tests.parallel.test_with_workers import ENVIRONMENT

gpu = pytest.mark.gpu


@pytest.mark.parametrize("shares", ["even", "auto"])
@pytest.mark.parametrize(
    ("servers", "workers"),
    [
        pytest.param("cuda", "cuda", marks=gpu),
        pytest.param("cuda", "cpu", marks=gpu),
        pytest.param("cpu", "cuda", marks=gpu),
        pytest.param("cpu", "cpu", marks=pytest.mark.slow),
    ],
)
def test_what_people_do_on_a_gpu_trains_as_in_one_process(lab, servers, workers, shares):
    script, options = ROOT / "tests/devices/recipes.py", ["--min-workers", 1, "--shares", shares]
    server = lab.parallel_server(script, servers, options=options, env=ENVIRONMENT)
    lab.bare_worker(server, ["--device", workers], env=ENVIRONMENT)
    output, results = server.finish(220), json.loads((lab.folder / "results.json").read_text())

    def is_right(result):
        return "error" in result and result["error"] <= result["tolerance"]

    wrong = {name: each for name, each in results.items() if not is_right(each)}
    assert results and not wrong, output
    if shares == "even":
        assert not {name: each for name, each in results.items() if each["spread"] < 5}, output
        assert "set aside" not in output and "on its CPU instead" not in output, output
