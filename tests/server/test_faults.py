"""Machines die, freeze, leave and return, and the run still ends on the weights of one process."""

import re
import signal
import time
from contextlib import closing

import pytest
import torch

from paramserver.checkpoint.files import CheckpointFiles
from tests import cases
from tests.cases import Large, assert_matches_reference
from tests.harness import until
from tests.relay import Relay
from tests.server.scenes import Gated, Scene, SmallGated, saved_version

PUSH_BYTES = 540_000


def kill_mid_push(scene, victim, relay):
    scene.held(victim)
    relay.allowance_up = relay.bytes_up + PUSH_BYTES // 2
    scene.open_gate(scene.gate + 3)
    until(lambda: relay.bytes_up >= relay.allowance_up, "half a push")
    victim.signal(signal.SIGKILL)


def test_a_worker_killed_in_the_middle_of_a_push(lab):
    scene = Scene(lab, first_gate=0)
    server = scene.start_server("--min-workers", 2)
    with closing(Relay(scene.address)) as relay:
        victim, survivor = scene.worker(via=relay.address, name="victim"), scene.worker()
        kill_mid_push(scene, victim, relay)
        server.wait_for(r'"victim"\) lost its connection')
        scene.finish(survivor)
    assert_matches_reference(lab, Gated)


@pytest.mark.parametrize("given_up", [False, True])
def test_a_worker_frozen_and_woken(lab, given_up):
    scene = Scene(lab, first_gate=0)
    server = scene.start_server("--min-workers", 2, "--timeout", 2 if given_up else 100)
    sleeper, other = scene.worker(name="sleeper"), scene.worker()
    scene.held(sleeper)
    sleeper.signal(signal.SIGSTOP)
    scene.advance_to(12)
    if given_up:
        server.wait_for(r'"sleeper"\) was silent')
    sleeper.signal(signal.SIGCONT)
    if given_up:
        server.wait_for(r'"sleeper"\) is back')
    # With the other gone, the run ends only if the sleeper really works again.
    other.signal(signal.SIGTERM)
    scene.finish(sleeper)
    assert_matches_reference(lab, Gated)


def test_with_no_worker_left_the_server_waits_and_says_so(lab):
    scene = Scene(lab)
    server = scene.start_server()
    only = scene.worker()
    scene.held(only)
    only.signal(signal.SIGKILL)
    server.wait_for("No worker is left")
    scene.finish(scene.worker())
    assert_matches_reference(lab, Gated)


def test_a_long_backward_pass_does_not_look_like_death(lab):
    scene = Scene(lab)
    server = scene.start_server("--timeout", 2)
    worker = scene.worker()
    scene.held(worker)
    # A frozen worker is the clock: three of them are given up, one after another, while the busy one stays.
    for number in range(3):
        frozen = scene.worker(name=f"frozen{number}")
        server.wait_for(rf'"frozen{number}"\) joined')
        frozen.signal(signal.SIGSTOP)
        server.wait_for(rf'"frozen{number}"\) was silent')
    scene.finish(worker)
    assert re.findall(r'"pc"\) (\w+)', server.output) == ["joined"]
    assert_matches_reference(lab, Gated)


class SlowEvaluation(Large):
    def after_epoch(self, epoch):
        deadline = time.monotonic() + 4
        while self.run and epoch == 0 and time.monotonic() < deadline:
            torch.ones(200, 200) @ torch.ones(200, 200)


def test_a_long_evaluation_does_not_look_like_death(lab):
    _, (worker,) = lab.train(*SlowEvaluation.argv(), workers=1, options=["--timeout", 1.5])
    assert "Lost the server" not in worker.output


class OneStep(Large):
    epochs, samples = 1, 24


def test_a_slow_transfer_does_not_look_like_death(lab, lan):
    server, _ = lab.train(*OneStep.argv(), workers=1, lan=lan(2, "3mbit"), options=["--timeout", 1])
    assert "was silent" not in server.output
    assert_matches_reference(lab, OneStep)


def test_a_push_whose_reply_is_cut_off_counts_once(lab):
    scene = Scene(lab, case=SmallGated)
    server = scene.start_server()
    with closing(Relay(scene.address)) as relay:
        worker = scene.worker(via=relay.address)
        scene.held(worker)
        relay.deaf = True
        scene.open_gate(10)
        until(lambda: saved_version(lab) == 4, "the push to be applied")
        relay.cut()
        server.wait_for("is back")
        scene.finish(worker)
    assert_matches_reference(lab, SmallGated)


def test_a_pulled_cable(lab, lan):
    hosts = lan(3).hosts
    scene = Scene(lab, hosts=hosts, first_gate=0)
    server = scene.start_server("--min-workers", 2, "--timeout", 2)
    unplugged, other = scene.worker(1, name="unplugged"), scene.worker(2)
    scene.held(unplugged)
    hosts[1].cable("out")
    scene.advance_to(12)
    unplugged.wait_for("Lost the server")
    hosts[1].cable("in")
    server.wait_for(r'"unplugged"\) is back')
    other.signal(signal.SIGTERM)
    scene.finish(unplugged)
    assert_matches_reference(lab, Gated)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_server_stopped_in_the_middle_of_an_epoch(lab, number):
    scene = Scene(lab, first_gate=14)
    every = [] if number == signal.SIGKILL else ["--checkpoint-every", 1000]
    first = scene.start_server("--min-workers", 2, *every)
    workers = scene.worker(), scene.worker()
    scene.one_held()
    until(lambda: saved_version(lab) >= (14 if number == signal.SIGKILL else 10), "a checkpoint")
    first.signal(number)
    assert first.wait() != 0
    assert "version 14" in scene.start_server("--min-workers", 2).wait_for("Resuming.*")[0]
    scene.finish(*workers)
    assert_matches_reference(lab, Gated)


def test_workers_go_back_an_epoch_with_the_server(lab):
    scene = Scene(lab, first_gate=4)
    scene.start_server()
    worker = scene.worker()
    until(lambda: saved_version(lab) == 4, "a checkpoint")
    early = (lab.folder / "run" / "checkpoint.pt").read_bytes()
    scene.advance_to(25)
    scene.server.kill()
    (lab.folder / "run" / "checkpoint.pt").write_bytes(early)
    (lab.folder / "run" / "checkpoint.next.pt").unlink(missing_ok=True)
    scene.start_server().wait_for("Resuming.*epoch 0, version 4")
    scene.finish(worker)
    assert_matches_reference(lab, Gated)


def kill_while_saving(scene):
    (scene.lab.folder / "die").touch()
    scene.open_gate(scene.gate + 3)
    assert scene.server.wait() == -signal.SIGKILL
    assert (scene.lab.folder / "run" / "checkpoint.partial").stat().st_size == 1000


def test_the_server_killed_in_the_middle_of_a_save(lab):
    scene = Scene(lab, first_gate=14)
    scene.start_server(env={"DIE_WHILE_SAVING": 1})
    worker = scene.worker()
    until(lambda: saved_version(lab) == 14, "a checkpoint")
    kill_while_saving(scene)
    scene.start_server().wait_for("Resuming.*version 14")
    scene.finish(worker)
    assert_matches_reference(lab, Gated)


def test_every_fault_in_one_run(lab, lan):
    hosts = lan(5).hosts
    scene = Scene(lab, hosts=hosts, first_gate=0, options=["--timeout", 3])
    server = scene.start_server("--min-workers", 3)
    killed, frozen, unplugged = (scene.worker(host, name=f"pc{host}") for host in (1, 2, 3))
    for worker in (killed, frozen, unplugged):
        scene.held(worker)
    hosts[1].rate("2mbit")
    sent = hosts[1].bytes()[0]
    frozen.signal(signal.SIGSTOP)
    scene.open_gate(3)
    until(lambda: hosts[1].bytes()[0] > sent + 150_000, "part of a push")
    killed.signal(signal.SIGKILL)
    scene.held(unplugged)
    hosts[3].cable("out")
    newcomer = scene.worker(4, name="newcomer")
    scene.advance_to(8)
    frozen.signal(signal.SIGCONT)
    scene.advance_to(13)
    server.signal(signal.SIGKILL)
    server.wait()
    hosts[3].cable("in")
    scene.start_server(env={"DIE_WHILE_SAVING": 1})
    scene.advance_to(18)
    kill_while_saving(scene)
    scene.open_gate(27)
    server = scene.start_server()
    for name in ("pc2", "pc3", "newcomer"):
        server.wait_for(rf'"{name}"\) is back')
    scene.finish(frozen, unplugged, newcomer)
    assert_matches_reference(lab, Gated)


class Longer(Gated):
    epochs = 6

    def make_scheduler(self):
        # The usual rate makes this wide net's loss jump about, even in one process.
        return torch.optim.lr_scheduler.OneCycleLR(self.optimizers[0], 0.002, total_steps=60)


@pytest.mark.parametrize(
    "options",
    [
        "--mode async",
        "--mode async --max-staleness 1 --compress int8",
        "--mode local --local-steps 2",
        "--mode local --local-steps 2 --compress lowrank:8",
        "--compress lowrank:8",
    ],
)
def test_other_modes_count_each_sample_once_through_a_kill_and_a_resume(lab, options):
    scene = Scene(lab, case=Longer, options=options.split())
    server = scene.start_server("--min-workers", 2)
    victim, survivor = scene.worker(), scene.worker(AS_ANOTHER_MACHINE=1)
    scene.one_held()
    victim.signal(signal.SIGKILL)
    scene.advance_to(8)
    until(lambda: saved_version(lab) >= 7, "a checkpoint")
    server.kill()
    extras = CheckpointFiles(lab.folder / "run").read()[1]["extras"]
    assert bool(extras.get("mirror")) == ("--compress" in options)
    assert bool(extras.get("outer momentum")) == ("local" in options)
    server = scene.start_server()
    newcomer = scene.worker()
    server.wait_for(r"2 connected")
    scene.finish(survivor, newcomer)
    losses = cases.result(lab)["losses"]
    assert len(losses) == Longer.epochs
    assert losses[-1] < losses[0] / 2
