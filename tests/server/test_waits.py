"""Every wait has an end or a voice, with real processes. The core's tests have each mode and kind of loop."""

import time
from contextlib import closing
from pathlib import Path

import torch

from paramserver.server.silences import Silences
from testbed.lan import FULL
from tests.cases import assert_matches_reference
from tests.relay import Relay
from tests.server.scenes import Gated, Scene, SmallGated

SLOW_HANDLER = """
    import signal, time, torch, paramserver

    model = torch.nn.Linear(1, 1)
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), 1))
    signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.5))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with run._role._serving.driver.borrowed():
        assert run._role._host.listener.receive(0.3) is None
"""


def test_a_wait_ends_though_a_signals_handler_outlasts_it(lab):
    lab.server(lab.script(SLOW_HANDLER)).finish()


SCRIPT = """
    import ctypes, os, time, torch, paramserver
    from paramserver.protocol.transport import sockets

    sockets.HANDSHAKE = float(os.environ.get("HANDSHAKE", sockets.HANDSHAKE))

    def hold_the_lock(name):
        ctypes.PyDLL(None).sleep(int(os.environ.get(name, 0)))

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), 1))
    for epoch in run.epochs(2):
        for step in run.steps(int(os.environ.get("STEPS", 10))):
            if run.version >= 3 and os.environ.get("STUCK"):
                time.sleep(1000)
            hold_the_lock("STEP")
            (loss := -model.weight.sum()).backward()
            run.step(loss)
        if epoch == 0:
            hold_the_lock("EVALUATION")
    print("ended on", model.weight.item())
"""


def test_a_stuck_worker_is_named_while_it_is_alone_and_passed_over_once_it_is_not(lab):
    script = lab.script(SCRIPT)
    server = lab.server(script, options=["--timeout", 2])
    lab.worker(server, script, options=["--name", "den"], env={"STUCK": 1})
    server.wait_for(r'no update for .* Waiting for worker 0 \("den"\), which has had its turn for')
    lab.worker(server, script).finish()
    assert "ended on 20.0" in server.finish()
    assert server.output.count('"den") has not answered') == server.output.count("left out of the update") == 1


PARALLEL = """
    import os, time, torch, paramserver
    from pathlib import Path

    stall, done, server = Path("stall").absolute(), Path("done"), os.getpid()
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)

    @paramserver.parallel
    def scaled(x):
        if os.getpid() != server and stall.exists():
            time.sleep(1000)
        return x * weight

    def step():
        x, weight.grad = torch.arange(8.0), None
        scaled(x).sum().backward()
        assert weight.grad == 28

    for _ in range(3):
        step()
    stall.touch()
    while not done.exists():
        step()
        time.sleep(0.1)
"""


def test_a_parallel_call_goes_on_without_a_stuck_worker_and_names_it(lab):
    server = lab.parallel_server(lab.script(PARALLEL), options=["--min-workers", 1, "--shares", "even", "--timeout", 3])
    lab.bare_worker(server, ["--name", "den"])
    server.wait_for(r'"den"\) has been computing one share for')
    (lab.folder / "done").touch()
    assert server.finish().count("has been computing") == 1


def test_a_step_and_an_evaluation_that_hold_pythons_lock_past_every_timeout(lab):
    script, shared = lab.script(SCRIPT), {"HANDSHAKE": 0.5, "STEPS": 1}
    server = lab.server(script, options=["--timeout", 1], env=shared | {"EVALUATION": 7})
    worker = lab.worker(server, script, options=["--wait", 2], env=shared | {"STEP": 2})
    assert "too busy to answer" in worker.finish()
    assert "ended on 2.0" in server.finish() and "is back, with a timeout of" in server.output


def test_silences_that_recur_are_waited_for_and_one_long_sleep_teaches_little():
    silences = Silences(15)
    for now in (10, 20):
        assert silences.too_long(2, now)
        silences.heard(now)
    assert not silences.too_long(2.5, 30) and silences.too_long(4, 31) and silences.too_long(1, 1000)
    assert not silences.came_back(1000) and silences.timeout == 15
    silences.given_up(1000)
    assert silences.came_back(1020) and silences.timeout == 40
    silences.given_up(2000)
    assert silences.came_back(50_000) and silences.timeout == 160


class OneShare(SmallGated):
    epochs, samples, batch_size = 1, 24, 3


def test_a_relay_that_drops_while_two_workers_hold_one_share_is_not_blamed_on_the_data(lab):
    scene = Scene(lab, case=OneShare)
    server = scene.start_server("--min-workers", 2, "--timeout", 100)
    with closing(Relay(scene.address)) as relay:
        workers = [scene.worker(via=relay.address) for _ in range(2)]
        for worker in workers:
            scene.held(worker)
        relay.down = True
        relay.cut()
        server.wait_for("unless that was only their connections")
        relay.down = False
        scene.finish(*workers)
    assert_matches_reference(lab, OneShare)


class Paced(Gated):
    """Until the test has seen enough, steps are so long that a quick link helps and a slow upload ends in time."""

    epochs, samples = 1, 1440

    def backward(self, batch):
        if self.run and not Path("seen").exists():
            time.sleep(0.015 * len(batch[0]))
        return super().backward(batch)


def test_a_worker_whose_link_turns_slow_is_left_out_with_the_reason(lab, lan):
    hosts = lan(2).hosts
    scene = Scene(lab, case=Paced, hosts=hosts, first_gate=0)
    server = scene.start_server("--min-workers", 2)
    far = scene.worker(1, name="far")
    near = lab.worker(scene.address, *Paced.argv(), host=hosts[0])
    scene.held(far)
    hosts[1].rate("2mbit")
    scene.open_gate()
    reason = server.wait_for(r'"far"\) would not shorten the step.* its ([\d.,]+) Mbit/s link.* --compress auto')
    # Its first weights came before the change, so the mean over both ways is up to twice the new rate.
    assert float(reason[1].replace(",", "")) < 6
    hosts[1].rate(FULL)
    (lab.folder / "seen").touch()
    scene.finish(near, far)
    assert_matches_reference(lab, Paced)


LARGE = """
    import os, torch, paramserver

    class Numbers:
        def __len__(self):
            return 1_100_000

        def __getitems__(self, indices):
            return indices

    weight = torch.nn.Parameter(torch.zeros([1] * 16 + [2], dtype=torch.float64))
    model = torch.nn.ParameterList([weight])
    run = paramserver.join(model, torch.optim.SGD([weight], 1))
    loader = torch.utils.data.DataLoader(Numbers(), 550_000, shuffle=True, collate_fn=torch.tensor)
    for batch in run.batches(loader):
        if os.environ.get("DIES"):
            os._exit(9)
        (loss := -weight.sum() * batch.double().mean()).backward()
        run.step(loss, **{f"metric {run.version} {number}": number for number in range(50)})
    torch.save((weight.detach(), run.metrics), "result.pt")
"""


def test_a_huge_batch_a_tensor_of_17_dimensions_and_100_metric_names_all_travel(lab):
    script = lab.script(LARGE)
    server = lab.server(script, options=["--min-workers", 2])
    lab.worker(server, script, env={"DIES": 1})
    lab.worker(server, script).finish()
    server.finish()
    weight, metrics = torch.load(lab.folder / "result.pt")
    torch.testing.assert_close(weight, torch.full_like(weight, 1_099_999), rtol=1e-12, atol=0)
    assert metrics == {f"metric {version} {number}": number for version in range(2) for number in range(50)}
