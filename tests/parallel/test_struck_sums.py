"""Real workers that hold several calls' gradients."""

import re
import signal

import pytest
import torch

from tests.harness import until
from tests.parallel import holding
from tests.parallel.test_with_workers import ENVIRONMENT

LEFT = """
import atexit, copy, torch, paramserver

class Net(torch.nn.Linear):
    def forward(self, x):
        return (logits := super().forward(x)).square().mean(), logits

def compare():
    torch.testing.assert_close((model.weight.grad, ours[1]), (plain.weight.grad, theirs[1]), rtol=0, atol=1e-9)
    print("exact at exit")

atexit.register(compare)
model = paramserver.parallel(copy.deepcopy(plain := Net(4, 9000).double()))
for x in torch.randn(3, 8, 4).double():
    (ours := model(x))[0].backward(), (theirs := plain(x))[0].backward()
"""


@pytest.mark.parametrize("samples", [12, 1], ids=["shares", "whole calls"])
def test_a_freeze_a_pulled_cable_and_a_kill_in_the_middle_of_a_step_lose_nothing(lab, lan, samples):
    hosts, hold = lan(2, "1gbit").hosts, lab.folder / "hold"
    server = lab.parallel_server(holding.SCRIPT, samples, options=["--shares", "even"], host=hosts[0], env=ENVIRONMENT)
    worker = lab.bare_worker(server, host=hosts[1])

    def count(what):
        return int([0, *re.findall(rf"(\d+) {what}", server.output)][-1])

    def wait_for(more, counted):
        goal = counted() + more
        until(lambda: counted() >= goal or not server.running, lambda: server.output[-3000:])
        assert server.running, server.output[-3000:]

    for strike, mend in [
        (lambda: worker.signal(signal.SIGSTOP), lambda: worker.signal(signal.SIGCONT)),
        (lambda: hosts[1].cable("out"), lambda: hosts[1].cable("in")),
        (worker.kill, lambda: None),
    ]:
        wait_for(4 * holding.CALLS, lambda: count("spread,"))
        held = server.output.count("holding")
        hold.touch()
        until(lambda held=held: server.output.count("holding") > held, "the script to hold")
        replayed = count("replayed")
        strike()
        hold.unlink()
        until(lambda replayed=replayed: count("replayed") >= replayed + 3, lambda: server.output[-3000:])
        mend()
    (lab.folder / "stop").touch()
    assert "set aside" not in server.finish()
    holding.assert_exact(lab, samples)


def test_an_exit_handler_gets_the_gradients_and_outputs_of_a_step_that_was_left(lab):
    (script := lab.folder / "left.py").write_text(LEFT)
    # A forked process runs its exit handlers before its main thread has ended, which is not how a script ends.
    server = lab.parallel_server(script, options=["--min-workers", 1, "--shares", "even"], exec=True)
    lab.bare_worker(server)
    assert "exact at exit" in server.finish()


def test_even_shares_and_a_seed_repeat_a_run_bit_for_bit(lab):
    results = []
    for _ in range(2):
        argv = ["run", "--workers", 2, "--shares", "even", holding.SCRIPT, 12, 8]
        assert "64 of 64 calls spread" in lab.start("paramserver", *argv, env=ENVIRONMENT).finish()
        results.append(torch.load(lab.folder / "result.pt"))
    torch.testing.assert_close(*results, rtol=0, atol=0)
