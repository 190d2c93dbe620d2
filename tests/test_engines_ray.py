"""`paramserver ray`, on a real cluster of two private hosts."""

import contextlib
import importlib.util
import os
import secrets
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil
import pytest

from paramserver import cli
from tests.cases import Momentum, assert_matches_reference
from tests.engines import MIDDLE, Pauses, paused
from tests.harness import DEADLINE, require, until

RAY = Path(sysconfig.get_path("scripts"), "ray")
NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_IMPORT_WARNING": "1"}


def test_a_missing_extra_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert cli.main(["ray", "train.py"]) == 1
    assert 'pip install ".[ray]"' in capsys.readouterr().err


@pytest.mark.parametrize("amount", ["-1", "1.5", "nan", "many"])
def test_an_amount_that_ray_cannot_reserve_is_refused(capsys, amount):
    assert cli.main(["ray", f"--gpus={amount}", "train.py"]) == 2
    assert "--gpus needs a whole number, or a fraction" in capsys.readouterr().err


@pytest.fixture
def cluster(lab, lan):
    """Two nodes, of one CPU and two made-up GPUs each. Gives the function that starts the command on the first."""
    require(importlib.util.find_spec("ray"), "needs Ray")
    hosts, nodes = lan(2).hosts, []
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        variables = NO_TELEMETRY | {"RAY_TMPDIR": home, "RAY_ADDRESS": f"{hosts[0].ip}:6379"}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        try:
            for host, part in zip(hosts, ["--head", f"--address={hosts[0].ip}:6379"], strict=True):
                options = [part, f"--node-ip-address={host.ip}", "--num-cpus=1", "--num-gpus=2", "--block"]
                options += ["--include-dashboard=false"] * (part == "--head") + [f"--object-store-memory={80 << 20}"]
                log = lab.folder / f"node-{host.number}.log"
                with log.open("w") as file:
                    command = host.command(RAY, "start", "--disable-usage-stats", *options)
                    environment = os.environ | variables | {"PYTHONUNBUFFERED": "1"}
                    nodes.append(psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT))
                until(lambda log=log: "Ray runtime started" in log.read_text() or nodes[-1].poll(), log.read_text)
                assert nodes[-1].poll() is None, log.read_text()
            yield lambda *argv: lab.start("paramserver", "ray", *argv, env=variables, host=hosts[0], exec=True)
        finally:
            lab.close()
            for node in reversed(nodes):
                for process in [node, *node.children(recursive=True)] if node.poll() is None else []:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                node.wait(DEADLINE)


class Talks(Pauses):
    def before_epoch(self, epoch):
        if self.run and not self.run.is_server:
            print("my GPU is", os.environ["CUDA_VISIBLE_DEVICES"])


@pytest.mark.slow
def test_a_killed_worker_is_replaced(lab, cluster):
    command = cluster("--workers", 2, "--gpus", 1, *Talks.argv())
    workers = paused(lab, 2, lambda: command.output)
    assert len({os.readlink(f"/proc/{worker}/ns/net") for worker in workers}) == 2
    os.kill(workers[0], signal.SIGKILL)
    # The other is still paused, so it is a third process that takes over the share.
    paused(lab, 3, lambda: command.output)
    (lab.folder / "go").touch()
    output = command.finish()
    assert "was killed. Starting another" in output
    assert all(f"(task {slot}) my GPU is 0\n" in output for slot in range(2))
    assert_matches_reference(lab, Talks)


@pytest.mark.slow
def test_a_killed_task_is_replaced_and_sigterm_checkpoints_and_leaves_no_worker(lab, cluster):
    argv = ["--workers", 1, "--run-dir", "kept", *Pauses.argv()]
    command = cluster(*argv)
    psutil.Process(paused(lab, 1, lambda: command.output)[0]).parent().kill()
    workers = paused(lab, 2, lambda: command.output)
    command.signal(signal.SIGTERM)
    assert command.wait() == 128 + signal.SIGTERM
    until(lambda: not any(map(_running, workers)), "the workers to end")
    (lab.folder / "go").touch()
    assert f"epoch 1, version {MIDDLE}." in cluster(*argv).finish()
    assert_matches_reference(lab, Pauses)


def _running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Raises(Momentum):
    def before_epoch(self, epoch):
        if not self.run.is_server:
            raise RuntimeError("no data on this node")


@pytest.mark.slow
def test_a_script_that_raises_is_shown_and_not_started_again(cluster):
    command = cluster("--workers", 1, *Raises.argv())
    assert command.wait() == 1
    assert command.output.count("(task 0) RuntimeError: no data on this node") == 1


@pytest.mark.slow
def test_without_a_cluster_the_message_says_how_to_start_one(lab, lan):
    variables = NO_TELEMETRY | {"RAY_TMPDIR": lab.folder, "RAY_ADDRESS": None}
    command = lab.start("paramserver", "ray", *Momentum.argv(), env=variables, host=lan(1).hosts[0], exec=True)
    assert "ray start --head" in command.fail()
