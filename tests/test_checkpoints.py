"""Resuming, and what happens to damaged, foreign and unwritable checkpoints."""

import os
import random
import shutil
import subprocess
import threading
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paramserver
from paramserver.checkpoint import files
from tests import cases
from tests.cases import AdamW, reference
from tests.harness import require

FIXTURES = Path(__file__).with_name("fixtures")


class Stop(Exception):
    pass


def train(case, folder, *, stop_at=None, stop_after_epoch=None, state=None, **settings):
    """Alone, in this process. Returns each epoch's loss."""
    losses = []
    state = {"losses": losses} if state is None else state
    options = {"step_scheduler": case.scheduler, "clip_norm": case.clip_norm, "state": state, "run_dir": folder}
    with paramserver.join(case.model, case.optimizers, **options, **settings) as run:
        for epoch in run.epochs(case.epochs):
            case.before_epoch(epoch)
            for batch in run.batches(case.loader):
                run.step(**case.backward(batch))
                if run.version == stop_at:
                    raise Stop
            losses.append(run.loss)
            case.after_epoch(epoch)
            if epoch == stop_after_epoch:
                raise Stop
    return losses


def stopped(case, folder, **where):
    with pytest.raises(Stop):
        train(case, folder, **where)


def assert_resumes_exactly(case_type, folder):
    case = case_type()
    losses = train(case, folder)
    expected = reference(case_type)
    torch.testing.assert_close(case.model.state_dict(), expected["weights"], rtol=0, atol=1e-12)
    assert losses == pytest.approx(expected["losses"], abs=1e-12)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("checkpoint*")}


class Noisy(AdamW):
    """Draws on every source of randomness, and its loader has a generator of its own."""

    def make_model(self):
        np.random.seed(0), random.seed(0)
        layers = [nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3)]
        return nn.Sequential(*layers).double()

    def make_loader(self):
        return DataLoader(
            self.make_dataset(), self.batch_size, shuffle=True, generator=torch.Generator().manual_seed(3)
        )

    def loss(self, x, y):
        return super().loss(x + np.random.rand() * random.random(), y)


@pytest.mark.parametrize("case", [AdamW, Noisy])
@pytest.mark.parametrize("where", [{"stop_at": 2}, {"stop_at": 5}, {"stop_at": 8}, {"stop_after_epoch": 1}])
def test_a_run_stopped_anywhere_resumes_to_the_same_weights(tmp_path, case, where):
    stopped(case(), tmp_path, **where)
    assert_resumes_exactly(case, tmp_path)


class ChangesBeforeItsBatches(AdamW):
    def before_epoch(self, epoch):
        with torch.no_grad():
            self.model[0].weight.mul_(0.9)


def test_code_that_runs_again_on_resuming_takes_effect_once(tmp_path):
    stopped(ChangesBeforeItsBatches(), tmp_path, stop_at=7)
    assert_resumes_exactly(ChangesBeforeItsBatches, tmp_path)


class ChangesAfterItsBatches(AdamW):
    def after_epoch(self, epoch):
        with torch.no_grad():
            self.model[0].weight.mul_(0.9)


def test_weights_half_edited_by_the_script_are_not_saved(tmp_path):
    stopped(ChangesAfterItsBatches(), tmp_path, stop_after_epoch=1)
    assert_resumes_exactly(ChangesAfterItsBatches, tmp_path)


def test_a_finished_run_has_no_epoch_left_and_a_larger_n_extends_it(tmp_path):
    class Shorter(cases.Momentum):
        epochs = 2

    first, again = Shorter(), Shorter()
    train(Shorter(), tmp_path)
    before = contents(tmp_path)
    train(again, tmp_path, stop_after_epoch=0, stop_at=1)
    assert contents(tmp_path) == before
    torch.testing.assert_close(again.model.state_dict(), reference(Shorter)["weights"], rtol=0, atol=1e-12)
    assert not torch.equal(again.model[0].weight, first.model[0].weight)
    assert_resumes_exactly(cases.Momentum, tmp_path)


def test_a_run_that_stopped_early_counts_as_finished(tmp_path):
    def epochs_run(n):
        case, ran = cases.Momentum(), []
        with paramserver.join(case.model, case.optimizers, step_scheduler=case.scheduler, run_dir=tmp_path) as run:
            for epoch in run.epochs(n):
                for batch in run.batches(case.loader):
                    run.step(**case.backward(batch))
                ran.append(epoch)
                if epoch == 1:
                    break
        return ran

    assert (epochs_run(4), epochs_run(4), epochs_run(5)) == ([0, 1], [], [2, 3, 4])


def test_a_script_with_several_loops_resumes_in_the_right_one(tmp_path):
    def script(folder, stop_at=None):
        case = cases.Momentum()
        decay = torch.optim.lr_scheduler.StepLR(case.optimizers[0], 1, 0.5)
        state = {"decay": decay, "unused": case.scheduler}
        with paramserver.join(case.model, case.optimizers, state=state, run_dir=folder) as run:
            for _ in range(4):
                for batch in run.batches(case.loader):
                    run.step(**case.backward(batch))
                    if run.version == stop_at:
                        raise Stop
                decay.step()
        return case.model.state_dict()

    with pytest.raises(Stop):
        script(tmp_path / "stopped", stop_at=12)
    torch.testing.assert_close(script(tmp_path / "stopped"), script(tmp_path / "whole"), rtol=0, atol=0)


def test_state_of_every_plain_kind_is_restored_in_place(tmp_path):
    saved = {
        "best": np.float32(0.5),
        "history": [1, (2.0, "x"), None],
        "recent": deque([1, 2], maxlen=3),
        "counts": Counter(a=2),
        "seen": {3},
        "nested": {1: b"", "path": Path("a/b")},
        "array": np.arange(3.0),
        "tensor": torch.arange(3.0),
    }
    train(AdamW(), tmp_path, state=dict(saved))
    blank = {"history": [], "recent": deque(maxlen=3), "counts": Counter(a=1), "seen": set(), "nested": {}}
    blank |= {"array": np.zeros(3), "tensor": torch.zeros(3)}
    state = {"best": 0.0, **blank}
    train(AdamW(), tmp_path, state=state)
    assert all(state[key] is container for key, container in blank.items())
    assert state.pop("array").tolist() == state.pop("tensor").tolist() == [0, 1, 2]
    assert state == {key: saved[key] for key in state}


def test_state_that_cannot_be_saved_is_refused_at_join(tmp_path):
    with pytest.raises(paramserver.Error, match=r"state\['logs'\]\[0\] is a object"):
        train(AdamW(), tmp_path, state={"logs": [object()]})


def test_plain_pytorch_loads_the_weights(tmp_path):
    train(AdamW(), tmp_path)
    model = AdamW().model
    model.load_state_dict(torch.load(tmp_path / "checkpoint.pt")["model"])
    torch.testing.assert_close(model.state_dict(), reference(AdamW)["weights"], rtol=0, atol=1e-12)


def truncate(data):
    return data[: len(data) // 2]


def flip_a_bit(data):
    return data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, lambda data: b""])
def test_a_damaged_checkpoint_falls_back_to_the_previous_and_is_kept(tmp_path, caplog, damage):
    stopped(AdamW(), tmp_path, stop_at=8)
    latest = tmp_path / "checkpoint.pt"
    damaged = damage(latest.read_bytes())
    latest.write_bytes(damaged)
    assert_resumes_exactly(AdamW, tmp_path)
    assert "checkpoint.pt is truncated or corrupted" in caplog.text
    assert (tmp_path / "checkpoint.damaged-1.pt").read_bytes() == damaged


def test_two_damaged_checkpoints_are_an_error_and_are_kept(tmp_path):
    stopped(AdamW(), tmp_path, stop_at=8)
    for path in tmp_path.glob("*.pt"):
        path.write_bytes(truncate(path.read_bytes()))
    before = contents(tmp_path)
    with pytest.raises(paramserver.Error, match=r"checkpoint\.previous\.pt is truncated"):
        train(AdamW(), tmp_path)
    assert contents(tmp_path) == before


class Wider(AdamW):
    width = 32


@pytest.mark.parametrize(
    ("other", "named"), [(Wider, r"0\.bias is \(16,\) there and \(32,\)"), (cases.Momentum, "AdamW there and SGD")]
)
def test_another_scripts_checkpoint_is_refused_and_kept(tmp_path, other, named):
    train(AdamW(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(paramserver.Error, match=named):
        train(other(), tmp_path)
    assert contents(tmp_path) == before


def test_another_dataset_is_refused_in_the_middle_of_an_epoch(tmp_path):
    stopped(AdamW(), tmp_path, stop_at=8)
    before, case = contents(tmp_path), AdamW()
    case.loader = DataLoader(TensorDataset(*case.loader.dataset[:40]), 12)
    with pytest.raises(paramserver.Error, match="length is 51 in the checkpoint and 40"):
        train(case, tmp_path)
    assert contents(tmp_path) == before


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_cannot_run_code(tmp_path):
    files.CheckpointFiles(tmp_path).write({"model": Trap(tmp_path / "ran")})
    with pytest.raises(paramserver.Error, match="not a paramserver checkpoint"):
        train(AdamW(), tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_later_format_is_refused(tmp_path):
    files.CheckpointFiles(tmp_path).write({"format": files.FORMAT + 1})
    with pytest.raises(paramserver.Error, match="Upgrade"):
        train(AdamW(), tmp_path)


class Pinned(AdamW):
    """Needs no random numbers to be the same job under any release of torch."""

    def __init__(self):
        super().__init__()
        for parameter in self.model.parameters():
            parameter.data = torch.arange(parameter.numel()).double().sin().view_as(parameter) / 3

    def make_loader(self):
        x = torch.arange(self.samples * 6).double().square().sin().view(-1, 6)
        return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), self.batch_size)


@pytest.mark.parametrize("version", range(1, files.FORMAT + 1))
def test_a_run_directory_of_every_format_resumes(tmp_path, version):
    """Each fixture is `stopped(Pinned(), folder, stop_at=8)`, from the release that brought in its format."""
    shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "run")
    assert torch.load(tmp_path / "run" / "checkpoint.pt")["version"] == 8
    case = Pinned()
    steps = []
    case.optimizers[0].register_step_post_hook(lambda *_: steps.append(1))
    losses, expected = train(case, tmp_path / "run"), reference(Pinned)
    assert len(steps) == 7
    torch.testing.assert_close(case.model.state_dict(), expected["weights"], rtol=0, atol=1e-9)
    assert losses == pytest.approx(expected["losses"], abs=1e-9)


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    may_write, write = threading.Event(), files.CheckpointFiles.write
    written = []

    def slow_write(files, state):
        assert may_write.wait(60)
        written.append((state["version"], state["model"]))
        write(files, state)

    class Releasing(AdamW):
        def after_epoch(self, epoch):
            if epoch == 2:
                may_write.set()

    class OneEpoch(AdamW):
        def make_scheduler(self):
            scheduler = super().make_scheduler()
            self.epochs = 1
            return scheduler

    monkeypatch.setattr(files.CheckpointFiles, "write", slow_write)
    train(Releasing(), tmp_path)
    assert [version for version, _ in written] == [5, 15]
    torch.testing.assert_close(written[0][1], dict(reference(OneEpoch)["weights"]), rtol=0, atol=1e-12)


def test_a_full_disk_keeps_the_last_good_checkpoint(tmp_path, caplog):
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path], capture_output=True)
    require(mounted.returncode == 0, "needs root, to mount a small disk")
    try:
        stopped(AdamW(), tmp_path, stop_at=8)
        before = contents(tmp_path)
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "filler").write_bytes(bytes(1 << 20))
        assert_resumes_exactly(AdamW, tmp_path)
        assert caplog.text.count("Cannot write a checkpoint") == 1 and "No space left" in caplog.text
        assert contents(tmp_path) == before
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_two_servers_cannot_share_a_run_directory(lab):
    first = lab.server(*AdamW.argv(), options=["--run-dir", "run"])
    assert first.address
    assert "Another process is using" in lab.server(*AdamW.argv(), options=["--run-dir", "run"]).fail()
    lab.worker(first, *AdamW.argv()).finish()
    first.finish()
