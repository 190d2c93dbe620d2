"""Workers give way to their owner, lend every GPU, and divide themselves among runs."""

import re

import psutil
import pytest

from paramserver.launch import known_runs
from paramserver.protocol.messages import Needs
from tests.harness import until
from tests.launch.test_standby import FORKING, computing, has_ended, wait_for_count

TRAINS_UNTIL_TOLD = """
    import copy, os, sys, time, torch, paramserver

    model = torch.nn.Linear(6, 3).double()
    plain, model = copy.deepcopy(model), paramserver.parallel(model)
    while not os.path.exists(f"end-{sys.argv[1]}"):
        x = torch.randn(12, 6).double()
        for each in (plain, model):
            each(x).tanh().square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.1).step(), each.zero_grad()
        time.sleep(0.1)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-9)
"""


def connected(server):
    return int(([0, *re.findall(r"\((\d+) connected\)", server.output)])[-1])


def computes_on(lab, server, workers):
    """Once that many are connected, and each has computed."""
    asking = ["paramserver", "status", "--server", server.address, "--trust", server.key]
    until(lambda: connected(server) == workers, lambda: server.output)

    def shares():
        shown = lab.start(*asking, host=server.host).finish()
        return len(re.findall(r"(?m)^\d+ .* [1-9]\d* +\d+% .*B", shown)) == workers

    until(shares, lambda: server.output)


def experiment(lab, name, host):
    server = lab.parallel_server(lab.script(TRAINS_UNTIL_TOLD), name, options=["--shares", "even"], host=host)
    server.host = host
    return server


def ends_exactly(lab, server, name):
    (lab.folder / f"end-{name}").touch()
    assert re.search(r"Linear: [1-9]\d* of \d+ calls spread", server.finish())


@pytest.mark.parametrize("named", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_two_experiments_divide_the_workers_and_the_one_that_remains_gets_them_all(lab, lan, named):
    (home, *hosts), key = lan(3).hosts, lab.key()
    first = experiment(lab, "first", home)
    for host in hosts:
        lab.start(*FORKING, "worker", *["--server", home.ip] * named, "--trust", key, host=host)
    computes_on(lab, first, 2)
    second = experiment(lab, "second", home)
    assert second.address == f"{home.ip}:5556"
    computes_on(lab, second, 1), computes_on(lab, first, 1)
    ends_exactly(lab, first, "first")
    computes_on(lab, second, 2)
    ends_exactly(lab, second, "second")
    assert first.output.count(") joined") == second.output.count(") joined") == 2


def run(name, *takers, wanted=True):
    return Needs(name, 0, "", True, [], [], list(takers), wanted)


def test_only_the_latest_worker_moves_and_only_to_even_things_out():
    full, one, empty = run(b"full", b"a", b"b"), run(b"one", b"c"), run(b"empty")
    assert known_runs.RunChooser(b"d").best([full, empty, one], 0) is empty
    assert [known_runs.RunChooser(each).should_leave(full, [full, empty], 0, 0) for each in (b"a", b"b")] == [
        False,
        True,
    ]
    assert not known_runs.RunChooser(b"b").should_leave(full, [full, one], 0, 0)
    assert not known_runs.RunChooser(b"c").should_leave(one, [one, empty], 0, 0)


def test_a_worker_that_gets_no_share_tries_another_run_and_does_not_swing_back():
    choice, idle, busy = known_runs.RunChooser(b"a"), run(b"idle", b"a"), run(b"busy", b"b", b"c")
    assert not choice.should_leave(idle, [idle], 100, 0) and not choice.should_leave(idle, [idle, busy], 1, 0)
    assert choice.should_leave(idle, [idle, busy], 100, 0) and choice.best([idle, busy], 1) is busy
    assert not choice.should_leave(run(b"busy", b"b", b"c", b"a"), [run(b"idle")], 100, 200)
    choice.shun(busy)
    assert choice.best([idle, busy], 201) is idle


def test_a_pause_ends_the_process_that_computes_and_the_run_stays_exact(lab, lan):
    (home, host), key = lan(2).hosts, lab.key()
    server = experiment(lab, "only", home)
    worker = lab.start(*FORKING, "worker", "--server", home.ip, "--trust", key, host=host)
    computes_on(lab, server, 1)
    child = computing(worker)
    assert "Paused 1 worker, whose memory is free" in lab.start("paramserver", "pause").finish()
    assert has_ended(child) and not psutil.Process(worker.pid).children()
    server.wait_for(r"\) left"), worker.wait_for("Paused")
    assert "may compute again" in lab.start("paramserver", "resume").finish()
    computes_on(lab, server, 1)
    ends_exactly(lab, server, "only")
    assert "were not paused" in lab.start("paramserver", "resume").finish()


def test_a_worker_has_a_low_priority_and_keeps_its_key_out_of_the_process_list(lab, lan):
    key, command = lab.key(), ["paramserver", "worker", "--server", "127.0.0.1"]
    assert "No worker is at work" in lab.start("paramserver", "pause").finish()
    worker = lab.start(*command, "--trust", key, host=lan(1).hosts[0], exec=True, env={"GIVES_WAY": 1})
    worker.wait_for("Paused")
    process = psutil.Process(worker.pid)
    assert (
        process.nice() >= 10 and "--trust *" in " ".join(process.cmdline()) and key[:20] not in str(process.cmdline())
    )


def test_one_command_lends_every_gpu(lab, lan):
    (home, host), key = lan(2).hosts, lab.key()
    server, variables = experiment(lab, "only", home), {"DEVICE": "sim", "SIM_COUNT": 2}
    worker = lab.start(*FORKING, "worker", "--server", home.ip, "--trust", key, host=host, env=variables)
    wait_for_count(worker, "Ready to compute on sim:", 2)
    computes_on(lab, server, 2)
    children = psutil.Process(worker.pid).children()
    ends_exactly(lab, server, "only")
    assert "sim:0" in worker.output and 'sim:1")' in server.output and "set aside" not in server.output
    worker.signal(2)
    assert worker.wait() == 130 and all(map(has_ended, children))
