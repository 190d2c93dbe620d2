"""A worker that is started once, with no script, and stays."""

import contextlib
import json
import re
import signal
from pathlib import Path

import psutil
import pytest

from paramserver.launch.trust import ServerKey
from paramserver.protocol.messages import Probe
from paramserver.protocol.transport.addresses import server_address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.status_client import StatusClient
from tests.cases import Momentum
from tests.harness import DEADLINE, until
from tests.launch import plain_loop
from tests.launch.plain_loop import STEPS, assert_matches_plain_pytorch, go, spread
from tests.relay import Relay

FORKING = ["python", Path(__file__).with_name("forking.py")]


def computing(worker):
    (child,) = psutil.Process(worker.pid).children()
    return child


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def wait_for_count(process, text, count):
    until(lambda: process.output.count(text) >= count, lambda: f"{count} times {text!r}:\n{process.output}")


def test_workers_in_empty_folders_last_through_a_kill_a_freeze_and_a_pulled_cable_and_serve_the_next_run(lab, lan):
    home, *hosts = lan(3).hosts
    key = lab.key()
    folders = [lab.folder / name for name in ("one", "other")]
    for folder in folders:
        folder.mkdir()
    commands = {"told": [*FORKING, "worker", "--server", home.ip], "searching": ["paramserver", "worker"]}
    workers = {
        name: lab.start(*command, "--name", name, env={"PARAMSERVER_TRUST": key}, host=host, folder=folder)
        for (name, command), host, folder in zip(commands.items(), hosts, folders, strict=True)
    }
    for worker in workers.values():
        worker.wait_for("runs whatever code the server")
        worker.wait_for("Waiting for a run")
    options = ["--shares", "even", "--min-workers", 2, "--timeout", 3]
    server = lab.parallel_server(
        plain_loop.write(lab, width=200, pauses=[*range(1, STEPS)]), options=options, host=home
    )

    def samples_at(step):
        """By worker, once the script is between that step's forward and its backward."""
        for earlier in range(step):
            go(lab, earlier)
        server.wait_for(f"paused at {step}\n")
        status = json.loads(lab.start("paramserver", "status", "--trust", key, "--json", host=hosts[0]).finish())
        return {worker["name"]: worker["samples"] for worker in status["workers"]}

    def assert_both_compute(step):
        before, after = samples_at(step), samples_at(step + 1)
        assert all(after[name] > before.get(name, 0) for name in workers), server.output

    assert_both_compute(1)
    computing(workers["told"]).kill()
    go(lab, 2)
    workers["told"].wait_for("ended with signal 9. Another takes its place")
    wait_for_count(server, ") joined", 3)
    assert_both_compute(4)

    frozen = computing(workers["searching"])
    frozen.suspend()
    go(lab, 5)
    server.wait_for("searching.* is given up")
    server.wait_for("paused at 6\n")
    frozen.resume()
    wait_for_count(server, "is back", 1)
    assert_both_compute(7)

    hosts[0].cable("out")
    go(lab, 8)
    server.wait_for("told.* is given up")
    server.wait_for("paused at 9\n")
    hosts[0].cable("in")
    wait_for_count(server, "is back", 2)
    assert_both_compute(10)

    first = [computing(worker) for worker in workers.values()]
    go(lab, 11)
    assert spread(server.finish())[0] == STEPS
    assert_matches_plain_pytorch(lab)

    script = plain_loop.write(lab, activation="sin")
    server = lab.parallel_server(script, options=["--shares", "even", "--min-workers", 2], host=home)
    calls, part = spread(server.finish())
    assert calls == STEPS and part >= 60 and server.output.count(") joined") == 2
    assert all(map(has_ended, first))
    for worker, number in zip(workers.values(), (signal.SIGINT, signal.SIGTERM), strict=True):
        worker.wait_for("(?s)(Waiting for the next one.*){2}Ready to compute")
        child = computing(worker)
        worker.signal(number)
        assert worker.wait() == 128 + number and has_ended(child)
        assert "Traceback" not in worker.output
    assert not [path for folder in folders for path in folder.iterdir()]
    assert_matches_plain_pytorch(lab)


HARMS_WORKERS = """
    import ctypes, os, sys, time, torch, paramserver
    server, harm = os.getpid(), sys.argv[1]

    @paramserver.parallel
    def target(x):
        if os.getpid() != server and harm == "crashes":
            os._exit(3)
        if os.getpid() != server and harm == "hangs":
            print("hanging", flush=True)
            # With the interpreter's lock held, and deaf to signals.
            ctypes.PyDLL(None).sigprocmask(0, b"\\xff" * 128, None)
            while True:
                ctypes.PyDLL(None).sleep(100)
        return 2 * x

    while not os.path.exists(f"end-{harm}"):
        assert target(torch.ones(4)).tolist() == [2] * 4
        time.sleep(0.1)
    raise KeyError("a mistake in the script")
"""


def test_a_worker_outlasts_runs_that_crash_it_hang_it_fail_or_use_join(lab, lan):
    (host,) = lan(1).hosts
    script, how = lab.script(HARMS_WORKERS), {"options": ["--shares", "even"], "bind": "127.0.0.1:5555", "host": host}
    server = lab.parallel_server(script, "crashes", **how)
    worker = lab.start(*FORKING, "worker", "--server", server.address, "--trust", lab.key(), host=host)
    worker.wait_for("status 3. That is 3 in a row, so this worker waits for the next run")
    (lab.folder / "end-crashes").touch()
    assert server.wait() == 1 and server.output.count(") joined") == 3

    server = lab.server(*Momentum.argv(), bind="127.0.0.1:5555", host=host)
    worker.wait_for("uses join.*Meanwhile this worker waits")
    server.kill()

    server = lab.parallel_server(script, "hangs", **how)
    worker.wait_for("hanging")
    hung = computing(worker)
    server.kill()
    until(lambda: has_ended(hung), "the process that hangs to be ended")

    server = lab.parallel_server(script, "nothing", **how)
    server.wait_for("Workers get target")
    (lab.folder / "end-nothing").touch()
    worker.wait_for("The server stopped: KeyError: 'a mistake in the script'")
    before = worker.wait_for("(?s)(.*?)The run is over.*Ready to compute")[1]
    # No process of this worker heard how the two earlier runs ended.
    assert before.count("The connection to the server has ended") == 2
    assert worker.output.count("process ended with") == 3 and "Traceback" not in worker.output

    orphan = computing(worker)
    worker.signal(signal.SIGKILL)
    until(lambda: has_ended(orphan), "the child to end with its supervisor")


IMPATIENT = f"""
    import runpy
    from paramserver.launch import known_runs
    known_runs.SILENCE = 2.0
    runpy.run_path({str(FORKING[1])!r})
"""

ENDS_WHEN_TOLD = """
    import os, time, torch, paramserver
    server = os.getpid()

    @paramserver.parallel
    def target(x):
        if os.getpid() != server:
            print(f"computing in {os.getpid()}.", flush=True)
        return 2 * x

    while not os.path.exists("end"):
        assert target(torch.ones(4)).tolist() == [2] * 4
        time.sleep(0.1)
"""


def assert_serves_again_and_only_then_says_that_the_run_is_over(lab, server, worker):
    worker.wait_for(f"computing in {computing(worker).pid}\\.")
    assert "is over" not in worker.output and "process ended" not in worker.output
    (lab.folder / "end").touch()
    server.finish()
    worker.wait_for("The run is over")


def test_an_unplugged_worker_says_that_the_server_is_silent_and_serves_the_same_run_again(lab, lan):
    home, host = lan(2).hosts
    server = lab.parallel_server(lab.script(ENDS_WHEN_TOLD), options=["--shares", "even"], host=home)
    command = ["python", lab.script(IMPATIENT, "impatient.py"), "worker", "--server", server.address]
    worker = lab.start(*command, "--trust", server.key, host=host)
    worker.wait_for("computing in")
    host.cable("out")
    assert "The server has not answered for 2 s" in worker.wait_for(".*Waiting for .*the next.*")[0]
    host.cable("in")
    assert_serves_again_and_only_then_says_that_the_run_is_over(lab, server, worker)


def test_a_broken_connection_is_not_the_end_of_the_run(lab):
    server = lab.parallel_server(lab.script(ENDS_WHEN_TOLD), options=["--shares", "even"])
    with contextlib.closing(Relay(server.address)) as relay:
        worker = lab.start(*FORKING, "worker", "--server", relay.address, "--trust", server.key)
        worker.wait_for("computing in")
        relay.cut()
        assert "The connection to the server has ended" in worker.wait_for(".*Waiting for .*the next.*")[0]
        assert_serves_again_and_only_then_says_that_the_run_is_over(lab, server, worker)


def test_a_late_answer_does_not_take_back_a_loss(lab):
    """Or the child that was ended for the loss would count as a crash."""
    server = lab.parallel_server(lab.script(ENDS_WHEN_TOLD))
    with StatusClient(server_address(server.address), Keys.from_key(server.key), DEADLINE) as client:
        server.signal(signal.SIGSTOP)
        loss = until(lambda: client.loss(0.1, Probe(), 2), "the silence to be noticed")
        server.signal(signal.SIGCONT)
        assert client._dealer.poll(DEADLINE * 1000)
        assert client.loss(DEADLINE, Probe(), 2) == loss


def test_a_worker_that_is_stopped_within_the_targets_code_says_goodbye(lab):
    script = lab.script("""
        import os, time, torch, paramserver
        server = os.getpid()
        def target(x):
            if os.getpid() != server:
                print("computing", flush=True)
                time.sleep(120)
            return 2 * x
        paramserver.parallel(target)(torch.ones(4))
        time.sleep(120)
    """)
    server = lab.parallel_server(script, options=["--shares", "even", "--min-workers", 1])
    worker = lab.bare_worker(server)
    worker.wait_for("computing")
    worker.signal(signal.SIGTERM)
    assert worker.wait(20) == 128 + signal.SIGTERM
    server.wait_for(r"\) left")


@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        (["--wait", 0], 1, "Gave up on the server after 0 s: nothing listens"),
        (["--device", "meta"], 2, "It finds: cpu"),
    ],
)
def test_a_worker_that_would_wait_in_vain_ends(lab, lan, options, status, said):
    command = [*FORKING, "worker", "--server", "127.0.0.1", "--trust", ServerKey.new().text, *options]
    worker = lab.start(*command, host=lan(1).hosts[0])
    (error,) = re.findall("error: .*", worker.fail())
    assert said in error and worker.wait() == status
