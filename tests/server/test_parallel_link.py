"""`parallel` on a link that is slower than its computing."""

import torch

from testbed.lan import FULL
from tests.harness import until
from tests.server import linked

SIZE = sum(weight.nbytes for weight in linked.Tied().double().parameters())


def close(result, ours, plain):
    torch.testing.assert_close(result[ours], result[plain], rtol=0, atol=1e-9)


def test_a_weight_read_outside_its_module_is_waited_for_and_no_change_is_missed(lab, lan):
    server, (worker,) = lab.spread(linked.__file__, 9, workers=1, lan=lan(2, "50mbit"))
    assert "10 of 10 calls spread" in server.output
    assert "waits for all" not in worker.output
    close(torch.load(lab.folder / "result.pt"), "weights", "plain_weights")


def test_a_forward_that_is_computed_again_does_not_exchange_again(lab, lan):
    server, (worker,) = lab.spread(linked.__file__, 3, "spare", workers=1, lan=lan(2, "50mbit"))
    assert "4 of 4 calls spread" in server.output and "waits for all" in worker.output
    close(torch.load(lab.folder / "result.pt"), "weights", "plain_weights")


def test_a_worker_whose_link_is_too_slow_gets_no_share_and_the_log_says_why(lab, lan):
    hosts = lan(2, "10mbit").hosts
    server = lab.parallel_server(linked.__file__, 1500, options=["--min-workers", 1], host=hosts[0])
    lab.bare_worker(server, host=hosts[1])
    server.wait_for(r"gets no share: weights and gradients take .* Mbit/s link.* might help with --compress auto")
    assert hosts[0].bytes()[0] + hosts[0].bytes()[1] < 4 * SIZE


RECOVERS = """
    import os, time, torch, paramserver
    from pathlib import Path

    recovered, shared, done = (Path(name).absolute() for name in ("recovered", "shared", "done"))
    weight, server = torch.rand(80_000, dtype=torch.float64, requires_grad=True), os.getpid()

    @paramserver.parallel
    def scaled(x):
        time.sleep(0.002 * len(x))
        if os.getpid() != server and len(x) > 5 and recovered.exists():
            shared.touch()
        return x * weight.square().sum()

    while not done.exists():
        weight.grad = None
        scaled(torch.ones(64)).sum().backward()
        with torch.no_grad():
            torch.testing.assert_close(weight.grad, 128 * weight, rtol=0, atol=1e-9)
            weight -= 1e-5 * weight.grad
"""


def test_a_link_that_was_too_slow_is_used_once_it_recovers(lab, lan):
    hosts = lan(2, "4mbit").hosts
    server = lab.parallel_server(lab.script(RECOVERS), options=["--min-workers", 1], host=hosts[0])
    lab.bare_worker(server, host=hosts[1])
    server.wait_for(r"gets no share: weights and gradients take .* Mbit/s link")
    for host in hosts:
        host.rate(FULL)
    (lab.folder / "recovered").touch()
    until((lab.folder / "shared").exists, lambda: server.output)
    server.wait_for("helps now, and gets shares again")
    (lab.folder / "done").touch()
    server.finish()


def test_compression_trains_on_few_bytes_and_evaluates_exactly(lab, lan):
    network, steps = lan(2, "200mbit"), 40
    server, _ = lab.spread(linked.__file__, steps, workers=1, lan=network, options=["--compress", "lowrank"])
    result = torch.load(lab.folder / "result.pt")
    assert f"{steps + 1} of {steps + 1} calls spread" in server.output
    assert sum(network.hosts[0].bytes()) < 0.12 * 2 * steps * SIZE
    assert result["loss"] < 1.1 * result["plain_loss"] < 1
    close(result, "evaluated", "evaluated_plainly")
