"""Whole runs that need nothing of Linux."""

import re
import socket

import psutil
import pytest
import torch

from tests.cases import AdamW, Large, Momentum, assert_matches_reference
from tests.harness import until
from tests.systems import jobs


def run(lab, *argv, workers=2, **how):
    return lab.start("paramserver", "run", "--workers", workers, *argv, **how)


def checkpointed(lab):
    return torch.load(lab.folder / "run" / "checkpoint.pt")["version"]


@pytest.mark.only_portable
def test_the_demo(lab):
    assert float(re.search(r"Test accuracy: ([\d.]+)%", lab.start("paramserver", "demo").finish())[1]) > 93


@pytest.mark.only_portable
def test_run_with_a_join_script(lab):
    output = run(lab, "--run-dir", "größe 1", *Large.argv(), env={"PYTHONWARNDEFAULTENCODING": 1}).finish()
    assert_matches_reference(lab, Large)
    assert not re.findall(r"(?:paramserver|protocol|worker)[\\/][\w\\/]+\.py:\d+: EncodingWarning", output)
    lines = (lab.folder / "größe 1" / "metrics.jsonl").read_bytes()
    assert lines.count(b"\n") == 15 and b"\r" not in lines
    assert "finished" in lab.start("paramserver", "show", "größe 1").finish().lower()


@pytest.mark.only_portable
def test_run_with_a_parallel_script(lab):
    run(lab, *jobs.parallel_script(lab)).finish()
    jobs.assert_spread_and_exact(lab, workers=2)


@pytest.mark.only_portable
def test_a_killed_server_takes_its_workers_along_and_then_resumes_and_checkpoints_on(lab):
    argv = ["--run-dir", "run", "--checkpoint-every", 0, *jobs.WaitsAfterAnEpoch.argv()]
    server = run(lab, *argv, workers=1)
    pid = int(server.wait_for(r"process (\d+) is waiting")[1])
    until((lab.folder / "run" / "checkpoint.pt").exists, "a checkpoint")
    family = psutil.Process(pid).children(recursive=True)
    psutil.Process(pid).kill()
    server.wait()
    assert family
    until(lambda: not any(map(alive, family)), "the workers to end")
    (lab.folder / "go").touch()
    output = run(lab, *argv, workers=1).finish()
    assert 0 < int(re.search(r"Resuming from .* version (\d+)", output)[1]) <= 5
    assert "Cannot" not in output
    assert checkpointed(lab) == 15
    assert torch.load(lab.folder / "run" / "checkpoint.previous.pt")["version"] > 5
    assert_matches_reference(lab, AdamW)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.only_portable
def test_closing_the_terminal_writes_a_checkpoint(lab):
    server = run(lab, "--run-dir", "run", *jobs.TerminalCloses.argv(), workers=1)
    assert server.wait() > 128, server.output
    assert checkpointed(lab) == 5


@pytest.mark.only_portable
def test_a_port_in_use_is_called_that(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in lab.server(*Momentum.argv(), bind=f"127.0.0.1:{port}").fail()


COARSE_CLOCK = """
    import runpy, sys, time

    for name in ("monotonic", "time"):
        setattr(time, name, lambda clock=getattr(time, name): clock() // 0.015625 * 0.015625)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("front", ["join", "parallel"])
def test_a_clock_that_ticks_every_15_6_ms(lab, front):
    """Each share here takes a fraction of a tick."""
    coarse = lab.script(COARSE_CLOCK, "coarse.py")
    if front == "join":
        lab.train(coarse, *Momentum.argv(), options=["--run-dir", "run"])
        assert_matches_reference(lab, Momentum)
    else:
        *options, script = jobs.parallel_script(lab)
        lab.spread(coarse, script, options=options)
        jobs.assert_spread_and_exact(lab, workers=2)
