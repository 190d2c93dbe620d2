"""What Windows, macOS and older releases of torch need, with their answers faked."""

import fcntl
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import torch

from paramserver.checkpoint.plain import from_plain, to_plain
from paramserver.protocol import system
from tests.cases import AdamW
from tests.checkpoint.runs import assert_resumes_exactly, stopped


@pytest.fixture
def windows(monkeypatch):
    """A file that this process has mapped, or whose name is in the set, cannot be renamed, replaced or removed."""
    held = set()

    def guarded(call):
        def guard(*paths, **options):
            mapped = Path("/proc/self/maps").read_text()
            if any(Path(path).name in held or str(path) in mapped for path in paths):
                raise PermissionError(13, "The process cannot access the file")
            return call(*paths, **options)

        return guard

    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr(system, "_is", lambda platform: platform == "win32")
    return held


@pytest.mark.parametrize("held", ["nothing", "checkpoint.previous.pt", "checkpoint.pt"])
def test_on_windows_a_resumed_run_checkpoints_whatever_a_reader_has_open(tmp_path, windows, caplog, held):
    stopped(AdamW(), tmp_path, stop_at=8)
    windows.add(held)
    assert_resumes_exactly(AdamW, tmp_path)
    pinned = held == "checkpoint.pt"
    assert torch.load(tmp_path / ("checkpoint.next.pt" if pinned else "checkpoint.pt"))["version"] == 15
    assert len(caplog.records) == caplog.text.count("the last checkpoint is checkpoint.next.pt") == pinned
    windows.clear()
    assert_resumes_exactly(AdamW, tmp_path)
    assert "Nothing was left to train" in caplog.text
    assert torch.load(tmp_path / "checkpoint.pt")["version"] == 15


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_the_file_is_synced_before_its_rename_and_the_directory_after(tmp_path, monkeypatch, platform):
    calls = []

    def note(how):
        def call(descriptor, *_):
            what = "directory" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file"
            calls.append((how, what, (tmp_path / "checkpoint.pt").exists()))

        return call

    monkeypatch.setattr(system, "_is", lambda asked: asked == platform)
    monkeypatch.setattr(os, "fsync", note("linux"))
    monkeypatch.setattr(fcntl, "fcntl", note("darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    stopped(AdamW(), tmp_path, stop_at=2)
    assert calls[:2] == [(platform, "file", False), (platform, "directory", True)]


def test_the_random_state_of_an_apple_gpu_is_restored(tmp_path, monkeypatch):
    restored = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: torch.tensor([4, 2], dtype=torch.uint8))
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state: restored.append(state.tolist()))
    stopped(AdamW(), tmp_path, stop_at=2)
    assert_resumes_exactly(AdamW, tmp_path)
    assert restored == [[4, 2]]


def test_a_checkpoint_holds_no_dtype_that_torch_2_4_cannot_save(tmp_path):
    stopped(AdamW(), tmp_path, stop_at=2)
    assert b"uint32" not in (tmp_path / "checkpoint.pt").read_bytes()
    for dtype in (np.uint8, np.uint16, np.uint32, np.uint64):
        array = np.array([0, np.iinfo(dtype).max], dtype)
        np.testing.assert_array_equal(from_plain(to_plain(array, "array")), array, strict=True)
