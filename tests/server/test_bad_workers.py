"""Workers that push what is not finite, fail on a share, or stop reading."""

import os
import signal

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from tests.cases import assert_matches_reference
from tests.server.scenes import Gated, Scene, SmallGated, saved_version


class Faulty(SmallGated):
    """With FAULT set, the worker misbehaves on the sample POISON, or else on its first three shares."""

    def __init__(self):
        super().__init__()
        self.faults = os.environ.get("FAULT", "").split()

    def make_model(self):
        model = super().make_model()
        model.register_buffer("level", torch.zeros(1, dtype=torch.float64))
        return model

    def make_loader(self):
        def collate(samples):
            if self.faults == ["unreadable"] and any(index == int(os.environ["POISON"]) for *_, index in samples):
                raise OSError("image file is truncated")
            return default_collate(samples)

        return DataLoader(self.make_dataset(), self.batch_size, shuffle=True, collate_fn=collate)

    def backward(self, batch):
        report = super().backward(batch)
        if poison := os.environ.get("POISON"):
            fault = self.faults[0] if int(poison) in batch[2] else None
        else:
            fault = self.faults.pop(0) if self.faults else None
        if fault in ("nan", "inf"):
            self.model[0].weight.grad[1, 1] = float(fault)
        elif fault == "buffer":
            self.model.level.fill_(float("nan"))
        elif fault == "raise":
            raise KeyError("no such \x1b[31m label")
        elif fault == "crash":
            os._exit(9)
        return report


@pytest.mark.parametrize("compress", ["none", "bf16"])
def test_a_push_with_nan_or_inf_is_refused_whole_and_its_worker_named(lab, compress):
    scene = Scene(lab, case=Faulty, first_gate=10**6)
    server = scene.start_server("--min-workers", 2, "--compress", compress)
    scene.finish(scene.worker(name="flaky", FAULT="nan inf buffer"), scene.worker())
    refusals = [line for line in server.output.splitlines() if "refused" in line]
    assert len(refusals) == 3
    assert all('"flaky"' in line and "NaN or Inf" in line for line in refusals)
    assert "0.weight" in refusals[0] and "level" in refusals[2]
    if compress == "none":
        assert_matches_reference(lab, Faulty)
    assert all(weight.isfinite().all() for weight in torch.load(lab.folder / "run" / "checkpoint.pt")["model"].values())


@pytest.mark.parametrize(
    ("fault", "said"), [("nan", "NaN or Inf"), ("raise", "KeyError"), ("crash", "crashed"), ("unreadable", "OSError")]
)
def test_a_share_that_fails_everywhere_stops_the_run_and_loses_nothing(lab, fault, said):
    scene = Scene(lab, case=Faulty, first_gate=10**6)
    server = scene.start_server("--min-workers", 3, "--checkpoint-every", 1000, "--timeout", 5)
    workers = [scene.worker(FAULT=fault, POISON=77) for _ in range(3)]
    output = server.fail()
    assert "77" in server.wait_for(r"sample indices \[(.*)\] fails wherever")[1].split(", ")
    assert said in output.split("fails wherever it runs")[1] and "\x1b" not in output
    assert all(worker.wait() != 0 for worker in workers)
    assert any("The server stopped" in worker.output and "Traceback" not in worker.output for worker in workers)
    assert saved_version(lab) == int(server.wait_for(r"at version (\d+)")[1])
    scene.start_server()
    scene.finish(scene.worker())
    assert_matches_reference(lab, Faulty)


class Megabyte(Gated):
    epochs, samples, batch_size = 1, 4240, 4

    def make_model(self):
        return torch.nn.Sequential(torch.nn.Linear(6, 13_000), torch.nn.Linear(13_000, 3)).double()

    def make_optimizers(self):
        # Gentle enough that a thousand steps do not amplify rounding.
        return [torch.optim.SGD(self.model.parameters(), lr=1e-4)]

    def make_scheduler(self):
        return None


def test_memory_levels_off_behind_a_worker_that_does_not_read(lab):
    scene = Scene(lab, case=Megabyte, first_gate=0, options=["--checkpoint-every", 1000, "--timeout", 1000])
    server = scene.start_server("--min-workers", 2)
    sleeper, other = scene.worker(AS_ANOTHER_MACHINE=1), scene.worker()
    scene.held(sleeper)
    sleeper.signal(signal.SIGSTOP)
    scene.advance_to(50)
    early = psutil.Process(server.pid).memory_info().rss
    scene.advance_to(1050)
    assert psutil.Process(server.pid).memory_info().rss - early < 8 * 2**20
    sleeper.signal(signal.SIGCONT)
    other.signal(signal.SIGTERM)
    scene.finish(sleeper)
    assert_matches_reference(lab, Megabyte)
