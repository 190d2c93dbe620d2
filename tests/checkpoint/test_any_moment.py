"""A script with several loops resumes exactly, whenever and however it was stopped, and with any loader."""

import contextlib
import os
import random
import signal

import pytest
import torch

import paramserver
from paramserver.loops import checks
from paramserver.protocol import system
from tests.checkpoint import stages
from tests.checkpoint.runs import Stop
from tests.harness import until


def stop_after(count, by_signal):
    moments = iter(range(count, -1000, -1))

    def moment(where):
        if next(moments) == 0:
            # A turn that raises after its step has lost its own remainder, which no checkpoint can give back.
            if by_signal or where == "after a step":
                return os.kill(os.getpid(), signal.SIGINT)
            raise Stop

    return moment


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("kind", stages.LOADERS)
def test_alone_stopped_again_and_again(tmp_path, monkeypatch, caplog, kind):
    """Each attempt gets a few moments further than the last, so that one run is stopped all along its way."""
    monkeypatch.setattr(system, "sync_file", lambda descriptor: None)
    # Its look through all of pytest's objects would take most of the time.
    monkeypatch.setattr(checks, "living", lambda *kinds: [])
    expected = stages.train(stages.Plain, kind)
    chance = random.Random(kind)
    slow = "persistent" in kind or "processes" in kind
    for attempt in range(50):  # noqa: B007
        moment = stop_after(chance.randint(1, 30 if slow else 18), by_signal=chance.random() < 0.5)
        with contextlib.suppress(Stop, KeyboardInterrupt):
            weights = stages.train(paramserver.join, kind, moment, run_dir=tmp_path)
            break
    assert 2 <= attempt < 49
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)
    torch.testing.assert_close(stages.train(paramserver.join, kind, run_dir=tmp_path), expected, rtol=0, atol=1e-12)
    assert all("Nothing was left to train" in record.message for record in caplog.records)


CHAOS = """
    import os, random, signal, sys, time, torch, paramserver
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from paramserver.checkpoint.writer import CheckpointWriter
    from tests.checkpoint import stages

    kind, count, how = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    moments = iter(range(count, -10_000, -1))

    def moment(*_):
        if next(moments) == 0:
            os.kill(os.getpid(), getattr(signal, how))

    def in_a_save(descriptor, sync=os.fsync):
        moment()
        sync(descriptor)

    def save_and_wait(writer, place, save=CheckpointWriter.save_unless_busy):
        # Otherwise the disk's speed decides which saves are skipped, and with that which moments there are.
        save(writer, place)
        writer.wait()

    if count >= 0:
        # Under nohup it is inherited as ignored, and the server would run on to its end.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        CheckpointWriter.save_unless_busy = save_and_wait
        os.fsync = in_a_save
        register_optimizer_step_post_hook(moment)

    def join(*arguments, **settings):
        run = paramserver.join(*arguments, **settings)
        # So that the workers, which may be a loop ahead, hear of whichever loop opens first.
        while run.is_server and run._role._host.listener.connected() < 2 and not os.path.exists("workers-ended"):
            time.sleep(0.01)
        return run

    torch.save(stages.train(join, kind, moment, alone=False), "result.pt")
"""


@pytest.mark.parametrize(("kind", "every", "most"), [("generator", 0, 36), ("persistent", 3600, 16)])
def test_a_server_killed_at_random_points_ends_on_the_weights_of_plain_pytorch(lab, kind, every, most):
    """Each server is killed within `most` moments. Saves have moments too, so frequent ones need more."""
    chance, script = random.Random(kind), lab.script(CHAOS)
    options, address, workers = ["--run-dir", "run", "--checkpoint-every", every, "--page", "off"], None, []
    for attempt in range(40):  # noqa: B007
        how = chance.choice(["SIGKILL", "SIGKILL", "SIGKILL", "SIGTERM", "SIGHUP"])
        server = lab.server(script, kind, chance.randint(5, most), how, options=options, bind=address)
        if not address:
            address = server.address
            workers = [lab.worker(address, script, kind, -1, how) for _ in range(2)]
        until(lambda: not server.running or not all(each.running for each in workers), "an end")  # noqa: B023
        assert all(each.running or each.wait() == 0 for each in workers), [each.output for each in workers]
        if not all(each.running for each in workers):
            # A server that was stopped after its goodbye leaves the next one nobody to wait for.
            (lab.folder / "workers-ended").touch()
        if server.wait() == 0:
            break
        assert server.wait() in (-signal.SIGKILL, 128 + getattr(signal, how)), server.output
    assert attempt >= 3
    expected = stages.train(stages.Plain, kind, alone=False)
    torch.testing.assert_close(torch.load(lab.folder / "result.pt"), expected, rtol=0, atol=1e-9)
