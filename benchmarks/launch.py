"""The processes of one measurement. They are forked: importing torch in each would take longer than many cases."""

import ctypes
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from benchmarks.lan import Lan, private_lan
from benchmarks.report import Failed

FORK = multiprocessing.get_context("fork")
# Longer than the slowest step or exchange, and than the evaluations that follow a run.
PATIENCE_SECONDS = 180


class Progress(ctypes.Structure):
    """What the timing process has done so far, in shared memory. Times are `time.monotonic()`."""

    _fields_ = (
        ("started_at", ctypes.c_double),
        ("first_step_at", ctypes.c_double),
        ("first_step", ctypes.c_long),
        ("steps", ctypes.c_long),
    )


class Launch:
    def __init__(self, folder: Path, lan: Lan | None) -> None:
        self.folder = folder
        self.lan = lan
        self.progress = FORK.RawValue(Progress)
        self.processes: list[BaseProcess] = []

    def start(self, name: str, host: int, work: Callable[[], Any]) -> BaseProcess:
        """Run `work` in a new process, on the LAN's host if there is a LAN."""

        def main() -> None:
            with open(self.folder / f"{name}.log", "a", buffering=1) as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            sys.stdout = sys.stderr = open(2, "w", buffering=1)  # noqa: SIM115
            if self.lan:
                self.lan.enter(host)
            (self.folder / f"{name}.json").write_text(json.dumps(work()))

        process = FORK.Process(target=main, name=name)
        process.start()
        self.processes.append(process)
        return process

    def kill(self, process: BaseProcess) -> None:
        process.kill()
        process.join()
        self.processes.remove(process)

    def wait_until(self, condition: Callable[[], bool], poll_seconds: float = 0.005) -> None:
        steps, deadline = self.progress.steps, time.monotonic() + PATIENCE_SECONDS
        while True:
            for process in self.processes:
                if process.exitcode:
                    raise Failed(f"{process.name} ended with status {process.exitcode}.\n{self._log(process)}")
            if condition():
                return
            if self.progress.steps != steps:
                steps, deadline = self.progress.steps, time.monotonic() + PATIENCE_SECONDS
            if time.monotonic() > deadline:
                logs = "\n".join(map(self._log, self.processes[:3]))
                raise Failed(f"Nothing happened for {PATIENCE_SECONDS} s after step {steps}.\n{logs}")
            time.sleep(poll_seconds)

    def result(self, process: BaseProcess) -> Any:
        """Wait for the process, and return what its work returned."""
        self.wait_until(lambda: process.exitcode == 0, poll_seconds=0.1)
        return json.loads((self.folder / f"{process.name}.json").read_text())

    def _log(self, process: BaseProcess) -> str:
        path = self.folder / f"{process.name}.log"
        return f"--- {process.name}\n{path.read_text(errors='replace')[-3000:] if path.exists() else ''}"


@contextmanager
def launch(hosts: int = 1, mbit: int | None = None) -> Iterator[Launch]:
    """With a rate, every host has a link of its own. Without one, all processes share this machine."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="paramserver-benchmark-")))
        started = Launch(folder, None if mbit is None else stack.enter_context(private_lan(hosts, mbit)))
        try:
            yield started
        finally:
            for process in list(started.processes):
                started.kill(process)


def in_own_process(work: Callable[[], Any]) -> Any:
    """The harness itself never trains: a process that has started threads cannot be forked safely."""
    with launch() as started:
        return started.result(started.start("process", 0, work))
