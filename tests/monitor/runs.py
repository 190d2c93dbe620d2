"""Writes run directories without training."""

import json
import sys
import time
from unittest import mock

import paramserver
from paramserver.monitor.recorder import Recorder
from paramserver.settings import Settings


def write_lines(folder, versions, loss=lambda version: 1 / version, samples=8, mode="a"):
    """As release 0.1.0 did, at an update a second."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metrics.jsonl").open(mode) as file:
        for version in versions:
            line = {"version": version, "epoch": (version - 1) // 1000, "time": 1e9 + version, "samples": samples}
            file.write(json.dumps(line | {"loss": loss(version), "metrics": {}}) + "\n")


def begin(folder, *arguments, version=0, status=None, worker_command=(), resumable=True, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    argv = ["train.py", *arguments]
    with mock.patch.multiple(sys, argv=argv, orig_argv=["python", *argv]):
        recorder = Recorder(folder, version, Settings(**settings), resumable=resumable)
        recorder.status = lambda: status
        recorder.start(worker_command=worker_command)
    return recorder


def write_run(folder, *arguments, updates=20, loss=lambda version: 1 / version, logged=None, error=None, **how):
    """An epoch has ten updates, and ends by logging."""
    recorder = begin(folder, *arguments, **how)
    for version in range(recorder.version + 1, updates + 1):
        values = {"loss": loss(version)} if loss else {}
        recorder.update(version, (version - 1) // 10, 8, values, time.time())
        if logged and version % 10 == 0:
            paramserver.log(**logged)
    recorder.close(error)
    return folder
