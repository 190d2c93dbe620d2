"""The jobs that every system must get right."""

import ctypes
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import torch

from tests.cases import AdamW, result
from tests.harness import until


def parallel_script(lab):
    for file in Path(__file__).with_name("scripts").glob("*.py"):
        shutil.copy(file, lab.folder)
    return ["--shares", "even", "--run-dir", "run", "train_parallel.py"]


def record(lab):
    return json.loads((lab.folder / "run" / "run-record.json").read_bytes())


def assert_spread_and_exact(lab, workers):
    weights = result(lab)
    torch.testing.assert_close(weights["parallel"], weights["plain"], rtol=0, atol=1e-9)
    assert [worker["samples"] for worker in record(lab)["starts"][-1]["workers"]] == [8 * 24 // (workers + 1)] * workers


class WaitsAfterAnEpoch(AdamW):
    """Until there is a file `go`."""

    def after_epoch(self, epoch):
        if self.run and epoch == 0:
            print("process", os.getpid(), "is waiting")
            until(Path("go").exists, "the test to let the job go on")


class TerminalCloses(AdamW):
    def after_epoch(self, epoch):
        if self.run and epoch == 0 and not Path("go").exists():
            close_terminal()
            until(lambda: False, "the signal")


def close_terminal():
    def as_windows_does():
        # It runs the process's handlers for CTRL_CLOSE_EVENT on a new thread, and ends it when they return.
        ctypes.windll.kernelbase.CtrlRoutine(2)
        os._exit(99)

    if os.name == "nt":
        threading.Thread(target=as_windows_does, daemon=True).start()
    else:
        signal.raise_signal(signal.SIGHUP)
