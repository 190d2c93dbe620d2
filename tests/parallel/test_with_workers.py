"""The cases with real worker processes. Many go through one run, since starting processes is most of the cost."""

import json
import os

import pytest

from tests.harness import ROOT

SCRIPT = ROOT / "tests/parallel/run_cases.py"
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
PATIENCE, TABLES = 600, ("habits", "targets", "crossing", "accumulating", "passing")
pytestmark = pytest.mark.timeout(PATIENCE + 60)


def passed(lab, server):
    faults = json.loads((lab.folder / "faults.json").read_text())
    assert not any(faults.values()), "\n".join(f"{name}: {fault}" for name, fault in faults.items() if fault)
    assert "set aside" not in server.output, server.output
    return len(faults)


def test_every_habit_and_kind_of_target_in_one_run(lab):
    argv = ["run", "--workers", 2, "--shares", "even", SCRIPT, "even", *TABLES]
    server = lab.start("paramserver", *argv, env=ENVIRONMENT)
    output = server.finish(PATIENCE)
    assert passed(lab, server) > 150
    assert "4 of 4 calls spread, and workers computed 67% of their samples" in output


def test_the_same_with_default_shares(lab):
    server = lab.start("paramserver", "run", "--workers", 2, SCRIPT, "auto", *TABLES, env=ENVIRONMENT)
    server.finish(PATIENCE)
    assert passed(lab, server) > 150


def test_the_same_with_samples_that_go_out_in_small_pieces(lab):
    argv = ["run", "--workers", 1, "--shares", "even", SCRIPT, "pieces", "targets", "crossing"]
    server = lab.start("paramserver", *argv, env=ENVIRONMENT)
    output = server.finish(PATIENCE)
    assert passed(lab, server) > 60
    assert output.count("a piece for the server") > 100 and output.count("a piece for a worker") > 250


def test_trainers_across_hosts(lab, lan):
    server, _ = lab.spread(SCRIPT, "even", "frameworks", workers=1, lan=lan(2), env=ENVIRONMENT, timeout=PATIENCE)
    assert passed(lab, server) >= 10


def test_threads_that_call_parallel_at_once_share_one_server(lab):
    script = lab.script("""
        import copy, threading
        from concurrent.futures import ThreadPoolExecutor
        import torch, paramserver
        from tests.parallel.comparing import batches, mlp, train

        torch.set_default_dtype(torch.float64)
        models, data, together = [mlp() for _ in range(6)], batches(6), threading.Barrier(3, timeout=60)
        expected = [train(copy.deepcopy(model), data=data) for model in models]

        def trial(model):
            together.wait()
            return train(paramserver.parallel(model), data=data)

        with ThreadPoolExecutor(3) as threads:
            torch.testing.assert_close(list(threads.map(trial, models)), expected, rtol=0, atol=1e-9)
    """)
    output = lab.start("paramserver", "run", "--workers", 1, "--shares", "even", script, env=ENVIRONMENT).finish()
    assert output.count("Run directory") == 1 and "6 of 6 calls spread" in output
