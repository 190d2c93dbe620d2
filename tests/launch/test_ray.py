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

from paramserver.launch import cli
from tests.cases import Momentum, assert_matches_reference
from tests.harness import DEADLINE, Lan, require, until
from tests.launch import plain_loop
from tests.launch.engines import MIDDLE, Pauses, paused

RAY = Path(sysconfig.get_path("scripts"), "ray")
NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0"}


def test_a_missing_extra_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert cli.main(["ray", "train.py"]) == 1
    assert 'pip install ".[ray]"' in capsys.readouterr().err


@pytest.mark.parametrize("amount", ["-1", "1.5", "nan", "many"])
def test_an_amount_that_ray_cannot_reserve_is_refused(capsys, amount):
    assert cli.main(["ray", f"--gpus={amount}", "train.py"]) == 2
    assert "--gpus needs a whole number, or a fraction" in capsys.readouterr().err


@contextlib.contextmanager
def ray_node(host, options, variables):
    log = Path(variables["RAY_TMPDIR"], f"node-{host.number}.log")
    resources = ["--num-cpus=1", "--num-gpus=2", f"--object-store-memory={80 << 20}"]
    command = host.command(RAY, "start", "--block", f"--node-ip-address={host.ip}", *resources, *options)
    with log.open("w") as file:
        node = subprocess.Popen(command, env=os.environ | variables, stdout=file, stderr=file, start_new_session=True)
    try:
        until(lambda: "Ray runtime started" in log.read_text() or node.poll(), log.read_text)
        assert node.poll() is None, log.read_text()
        yield
    finally:
        # Ray gives its processes groups of their own, but they stay in this session.
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == node.pid:
                    os.kill(pid, signal.SIGKILL)
        node.wait(DEADLINE)


@pytest.fixture(scope="module")
def nodes():
    """Two, of one CPU and two made-up GPUs each. Gives the first, and the variables that lead to it."""
    require(importlib.util.find_spec("ray"), "needs Ray")
    with contextlib.ExitStack() as stack:
        head, other = stack.enter_context(contextlib.closing(Lan(2, "full"))).hosts
        variables = NO_TELEMETRY | {
            # Ray's sockets need a short path.
            "RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")),
            "RAY_ADDRESS": f"{head.ip}:6379",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # With Ray's defaults, a busy machine starves its tasks and gives up on its nodes.
            "RAY_worker_niceness": "0",
            "RAY_raylet_start_wait_time_s": str(DEADLINE),
            "RAY_agent_register_timeout_ms": str(1000 * DEADLINE),
            "PYTHONUNBUFFERED": "1",
        }
        stack.enter_context(ray_node(head, ["--head", "--include-dashboard=false"], variables))
        stack.enter_context(ray_node(other, [f"--address={head.ip}:6379"], variables))
        yield head, variables


@pytest.fixture
def cluster(lab, nodes):
    head, variables = nodes
    return lambda *argv: lab.start("paramserver", "ray", *argv, env=variables, host=head)


class Talks(Pauses):
    def before_epoch(self, epoch):
        if self.run and not self.run.is_server:
            print("my GPU is", os.environ["CUDA_VISIBLE_DEVICES"])


@pytest.mark.slow
@pytest.mark.timeout(600)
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
@pytest.mark.timeout(600)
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


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_parallel_script_is_spread_and_a_killed_worker_is_replaced(lab, cluster):
    command = cluster("--workers", 2, "--shares", "even", plain_loop.write(lab, pauses=[3]))
    command.wait_for("paused at 3", timeout=3 * DEADLINE)
    workers = [each for each in psutil.process_iter(["cmdline", "cwd"]) if each.info["cwd"] == str(lab.folder)]
    next(each for each in workers if "--once" in each.info["cmdline"]).kill()
    command.wait_for(r"(?s)was killed. Starting another.*\) joined", timeout=3 * DEADLINE)
    plain_loop.go(lab, 3)
    assert plain_loop.spread(command.finish())[0] == plain_loop.STEPS
    plain_loop.assert_matches_plain_pytorch(lab)


def _running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Raises(Momentum):
    def before_epoch(self, epoch):
        if not self.run.is_server:
            raise RuntimeError("no data on this node")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_script_that_raises_is_shown_and_not_started_again(cluster):
    command = cluster("--workers", 1, *Raises.argv())
    assert command.wait() == 1
    assert command.output.count("(task 0) RuntimeError: no data on this node") == 1


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_without_a_cluster_the_message_says_how_to_start_one(lab, lan):
    variables = NO_TELEMETRY | {"RAY_TMPDIR": lab.folder, "RAY_ADDRESS": None}
    command = lab.start("paramserver", "ray", *Momentum.argv(), env=variables, host=lan(1).hosts[0])
    assert "ray start --head" in command.fail()
