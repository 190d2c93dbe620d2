"""The command line: mistakes, interrupts, and the workers that it starts."""

import re
import shlex
import signal
import socket
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from paramserver import settings
from paramserver.launch import cli
from paramserver.protocol.transport.addresses import server_address
from tests.cases import Large, Momentum, assert_matches_reference
from tests.harness import TOKEN, require, until
from tests.server.scenes import Gated, Scene

SCRIPT = """
    import torch, paramserver
    model = torch.nn.Linear(2, 1)
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), lr=0.1){settings})
    for _ in run.steps(3):
        loss = model(torch.ones(2)).sum()
        loss.backward()
        {inside}
        run.step(loss)
    {after}
"""


def script(lab, settings="", inside="pass", after="pass"):
    return lab.script(SCRIPT.format(settings=settings, inside=inside, after=after))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "COMMAND"),
        ("serve train.py", "invalid choice"),
        ("run", "Name the script"),
        ("run missing.py", "There is no script 'missing.py'"),
        ("run --worker 2 train.py", "Did you mean --workers?"),
        ("run --workers two train.py", "--workers needs a whole number"),
        ("run --epochs 2 train.py", "go after its name"),
        ("worker --mode async train.py", "--mode is an option of `paramserver server`"),
        ("server --mode fast train.py", "one of sync, async, local, hogwild"),
        ("server --compress zip train.py", "none, auto, bf16"),
        ("server --mode hogwild --compress int8 train.py", "Its choices are none and auto"),
        ("server --mode sync --max-staleness 2 train.py", "is for --mode async"),
        ("server --checkpoint-every nan train.py", "a number of seconds"),
        ("server --token ' ' train.py", "The token is empty"),
        ("worker --server 0.0.0.0 train.py", "every interface"),
    ],
)
def test_a_mistake_gets_one_message(capsys, monkeypatch, tmp_path, line, said):
    monkeypatch.chdir(tmp_path)
    assert cli.main(shlex.split(line)) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert said in message


def test_values_as_people_type_them():
    typed = {"mode": " Async\n", "compress": "LowRank: 8", "wait": "30s", "min_workers": " 2", "bind": "6000"}
    assert list(settings.from_keywords(typed).values()) == ["async", "lowrank:8", 30.0, 2, ("0.0.0.0", 6000)]


def test_the_command_line_overrides_the_script(lab):
    name = script(lab, ", mode='hogwild', min_workers=5, token='other'", after="print(run._status()['mode'])")
    server, _ = lab.train(name, workers=1, options=["--mode", "async"])
    assert "\nasync\n" in server.output


@pytest.mark.parametrize("start", [["python"], ["paramserver", "run"]])
def test_a_misspelt_setting(lab, start):
    output = lab.start(*start, script(lab, ", run_dri='x'")).fail()
    assert "train.py, line 4: There is no setting 'run_dri'. Did you mean 'run_dir'?" in output


@pytest.mark.parametrize("command", ["run", "server", "worker"])
def test_a_script_that_never_joins(lab, command):
    output = lab.start("paramserver", command, lab.script("print('hello')")).fail()
    assert output.count("hello") == output.count("without calling paramserver.join") == 1


@pytest.mark.parametrize("text", ["1 / 0", "def broken(:"])
def test_an_error_before_join_shows_once_and_only_the_scripts_frames(lab, text):
    process = lab.start("paramserver", "run", lab.script(text))
    assert process.wait() == 1
    assert process.output.count("Error") == 1 and "train.py" in process.output and "runpy" not in process.output


def test_an_exception_on_the_server_ends_the_workers_too(lab):
    name = script(lab, after="raise KeyError('in the evaluation')")
    server = lab.server(name)
    assert "The server stopped: KeyError: 'in the evaluation'" in lab.worker(server, name).fail()
    assert server.wait() == 1 and "Traceback" in server.output


def test_an_exception_in_the_loop_ends_run(lab):
    process = lab.start("paramserver", "run", "--workers", 1, script(lab, inside="raise KeyError('in the loop')"))
    assert process.wait() == 1
    assert process.output.count("Traceback") == process.output.count("paramserver: error:") == 1


def test_our_option_after_the_script_draws_a_warning_unless_it_is_the_scripts_too(lab):
    server, _ = lab.train(script(lab, after="print('--mode')"), "--mode", "x", "--compress=auto", workers=1)
    assert "--compress follows train.py" in server.output and "--mode follows" not in server.output


def test_a_mistake_in_the_loop_is_not_taken_for_bad_data(lab):
    server = lab.server(name := script(lab, inside="continue"), options=["--min-workers", 2])
    assert [worker.wait() for worker in [lab.worker(server, name) for _ in range(2)]] == [2, 2]
    assert server.fail().splitlines()[-1].startswith("paramserver: error: A turn of the loop ended without run.step")
    assert server.wait() == 2


def test_a_mistake_in_the_loop_is_placed_on_its_own_line_only(lab):
    process = lab.start("paramserver", "run", "--workers", 1, script(lab, inside="run.step(loss, weight=-1)"))
    assert process.wait() == 2
    assert re.findall(r"train\.py, line (\d+)", process.output) == ["8"]


def test_the_printed_command_works_as_pasted(lab):
    name = lab.script(SCRIPT.format(settings="", inside="pass", after="pass"), "my train.py")
    server = lab.start("paramserver", "server", "--bind", "127.0.0.1:0", "--run-dir", "run", name, "--note", "a $b; c")
    command = shlex.split(server.wait_for(r"    (paramserver worker .*)\n")[1])
    assert command[-3:] == ["my train.py", "--note", "a $b; c"]
    lab.start(*command).finish()
    server.finish()
    token_file = lab.folder / "run" / "token"
    token = token_file.read_text().strip()
    assert token in command and len(token) >= 32
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    assert [path for path in token_file.parent.rglob("*") if token.encode() in path.read_bytes()] == [token_file]


def assert_port_is_free(address):
    socket.create_server(server_address(address)).close()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_server_leaves_no_child_or_shared_memory(lab, number):
    shared_before = set(Path("/dev/shm").glob("tmp*"))
    scene = Scene(lab)
    server = scene.start_server("--workers", 1)
    scene.one_held()
    (child,) = psutil.Process(server.pid).children()
    assert TOKEN not in " ".join(child.cmdline())
    assert any(mapping.path.startswith("/dev/shm") for mapping in child.memory_maps())
    server.signal(number)
    assert server.wait(20) == (130 if number == signal.SIGINT else -number)
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, "the child to end", 20)
    assert "Traceback" not in server.output
    assert set(Path("/dev/shm").glob("tmp*")) <= shared_before
    assert_port_is_free(scene.address)


def test_ctrl_c_while_waiting_to_connect_and_for_workers(lab):
    server = lab.server(*Momentum.argv(), options=["--min-workers", 3])
    leaver, stayer = (lab.worker(server, *Momentum.argv()) for _ in range(2))
    leaver.wait_for("Joined the run"), stayer.wait_for("Joined the run")
    leaver.signal(signal.SIGINT)
    assert leaver.wait(20) == 130
    server.wait_for("left")
    server.signal(signal.SIGINT)
    assert server.wait(20) == 130
    assert "The server stopped: it was interrupted" in stayer.fail(20)
    assert_port_is_free(server.address)
    early = lab.worker(server.address, *Momentum.argv())
    early.wait_for("Waiting")
    early.signal(signal.SIGINT)
    assert early.wait(20) == 130
    assert all("Traceback" not in process.output for process in lab.processes)


def test_ctrl_c_during_a_push_saves_a_checkpoint_that_resumes(lab, lan):
    hosts = lan(2).hosts
    scene = Scene(lab, hosts=hosts, options=["--checkpoint-every", 1000])
    server = scene.start_server()
    worker = scene.worker(1)
    scene.held(worker)
    hosts[1].rate("200kbit")
    sent = hosts[1].bytes()[0]
    scene.open_gate()
    until(lambda: hosts[1].bytes()[0] > sent + 50_000, "part of a push")
    for process in (worker, server):
        process.signal(signal.SIGINT)
    assert worker.wait(20) == server.wait(20) == 130
    hosts[1].rate("full")
    scene.start_server().wait_for("Resuming.*version 3")
    scene.finish(scene.worker(1))
    assert_matches_reference(lab, Gated)


class SmallSharedMemory(Large):
    def __init__(self):
        super().__init__()
        from paramserver.protocol.transport import shared_memory

        if Path("shm").exists():
            shared_memory.DIRECTORY = "shm"


def test_too_little_shared_memory_falls_back_to_the_socket(lab):
    small = lab.folder / "shm"
    small.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", small], capture_output=True)
    require(mounted.returncode == 0, "needs root, to mount a small /dev/shm")
    try:
        server, workers = lab.train(*SmallSharedMemory.argv())
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)
    assert [process.output.count("take the socket") for process in (server, *workers)] == [1, 1, 1]
    assert_matches_reference(lab, Large)
