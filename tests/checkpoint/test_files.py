"""Checkpoints of every format, and damaged, foreign and unwritable ones."""

import errno
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import paramserver
from paramserver.checkpoint import files
from tests import cases
from tests.cases import AdamW, reference
from tests.checkpoint.runs import assert_resumes_exactly, contents, stopped, train
from tests.harness import require

FIXTURES = Path(__file__).parents[1] / "fixtures"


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
        with pytest.raises(paramserver.Error, match=r"No space left.*of version 8.*got to version 15\. Make room"):
            train(AdamW(), tmp_path)
        assert caplog.text.count("Cannot write a checkpoint") == 1 and "No space left" in caplog.text
        assert contents(tmp_path) == before
        (tmp_path / "filler").unlink()
        assert_resumes_exactly(AdamW, tmp_path)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_two_servers_cannot_share_a_run_directory(lab):
    first = lab.server(*AdamW.argv(), options=["--run-dir", "run"])
    assert first.address
    assert "Another process is using" in lab.server(*AdamW.argv(), options=["--run-dir", "run"]).fail()
    lab.worker(first, *AdamW.argv()).finish()
    first.finish()


@pytest.mark.parametrize("put_back", [False, True])
def test_a_moved_run_directory_is_named_and_the_last_checkpoint_is_tried_again(tmp_path, caplog, put_back):
    case, folder = AdamW(), tmp_path / "run"
    run = paramserver.join(case.model, case.optimizers, step_scheduler=case.scheduler, run_dir=folder)
    folder.rename(tmp_path / "moved")
    for batch in run.batches(case.loader):
        run.step(**case.backward(batch))
    assert re.search("Cannot write a checkpoint.*was moved or removed", caplog.text)
    if put_back:
        (tmp_path / "moved").rename(folder)
        run.close()
        assert torch.load(folder / "checkpoint.pt")["version"] == 5
    else:
        with pytest.raises(paramserver.Error, match=r"last checkpoint could not be written.*There is none.*moved"):
            run.close()


LOSES_ITS_LAST_CHECKPOINT = """
    import os, resource, torch, paramserver
    model, notes = torch.nn.Linear(2, 1), open("notes", "w")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), 0.1), run_dir="run")
    for step in run.steps(2):
        (loss := model.weight.sum()).backward()
        run.step(loss)
        if step:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    notes.write("the script's own end")
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    os.mkdir("run/checkpoint.partial")
"""


def test_a_script_whose_last_checkpoint_is_lost_ends_with_a_failing_status(lab):
    process = lab.start("python", lab.script(LOSES_ITS_LAST_CHECKPOINT), exec=True)
    assert re.search("(?s)ulimit -n.*error: The run's last checkpoint could not be written", process.fail())
    assert (lab.folder / "notes").read_text() == "the script's own end"


def test_so_does_a_server(lab):
    server = lab.server(*AdamW.argv(), options=["--run-dir", "run"])
    assert server.address
    (lab.folder / "run" / "checkpoint.partial").mkdir()
    lab.worker(server, *AdamW.argv()).finish()
    assert "error: The run's last checkpoint could not be written" in server.fail()
    cases.assert_matches_reference(lab, AdamW)


def test_too_many_open_files_does_not_count_against_a_checkpoint(tmp_path, monkeypatch):
    stopped(AdamW(), tmp_path, stop_at=8)

    def refuse(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(paramserver.Error, match=r"Cannot read .*checkpoint\.pt.*ulimit -n"):
        files.CheckpointFiles(tmp_path).read()
