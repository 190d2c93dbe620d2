"""The processes of one measurement. They are forked: importing torch in each would take longer than many cases."""

import ctypes
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

import paramserver
from benchmarks.bench import CORES, Failed
from benchmarks.job import UNLIMITED
from benchmarks.results import ROOT
from testbed import Unavailable
from testbed.lan import FULL, Lan, enter

FORK = multiprocessing.get_context("fork")
# Longer than the slowest step or exchange, and than the evaluations that follow a run.
PATIENCE_SECONDS = 120
log_folder: Path | None = None
"""Where what the processes of each launch printed is kept."""
tracing = False
"""Whether servers write a trace, which is kept there too."""
# paramserver may be an installed wheel's.
_PYTHONPATH = os.pathsep.join(dict.fromkeys(map(str, (Path(paramserver.__file__).parents[1], ROOT))))


class Progress(ctypes.Structure):
    """What the timing process has done so far, in shared memory. Times are `time.monotonic()`."""

    _fields_ = (
        ("started_at", ctypes.c_double),
        ("first_step_at", ctypes.c_double),
        ("first_step", ctypes.c_long),
        ("steps", ctypes.c_long),
        ("connected", ctypes.c_bool),
        ("enough", ctypes.c_bool),
        ("trained", ctypes.c_bool),
        ("inspected", ctypes.c_bool),
    )


class Launch:
    def __init__(self, folder: Path, lan: Lan | None, pinned: bool) -> None:
        self.folder = folder
        self.lan = lan
        self.pinned = pinned
        self.traced = tracing
        self.progress = FORK.RawValue(Progress)
        self.processes: list[BaseProcess] = []

    def start(
        self, name: str, host: int, work: Callable[[], Any], variables: Mapping[str, str] | None = None
    ) -> BaseProcess:
        """Run `work` in a new process, on the LAN's host if there is a LAN."""

        def main() -> None:
            os.setsid()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            with open(self.folder / f"{name}.log", "a", buffering=1) as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            sys.stdout = sys.stderr = open(2, "w", buffering=1)  # noqa: SIM115
            os.chdir(self.folder)
            for inherited in [each for each in os.environ if each.startswith("PARAMSERVER_")]:
                del os.environ[inherited]
            # The server keeps its key among the user's files, which a benchmark must leave alone.
            homes = dict.fromkeys(
                ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "PARAMSERVER_CACHE_DIR", "HOME"),
                str(self.folder),
            )
            os.environ.update(homes | {"PYTHONPATH": _PYTHONPATH} | dict(variables or {}))
            if self.pinned:
                os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[host]])
            if self.lan:
                enter(self.lan.hosts[host].namespace)
            (self.folder / f"{name}.json").write_text(json.dumps(work()))

        process = FORK.Process(target=main, name=name)
        process.start()
        self.processes.append(process)
        return process

    def signal(self, process: BaseProcess, number: int) -> None:
        """To the process and all that it has started."""
        for member in family(process):
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def kill(self, process: BaseProcess) -> None:
        self.signal(process, signal.SIGKILL)
        process.join()
        self.processes.remove(process)

    def output(self, process: BaseProcess) -> str:
        path = self.folder / f"{process.name}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_for(self, process: BaseProcess, pattern: str) -> re.Match[str]:
        self.wait_until(lambda: bool(re.search(pattern, self.output(process))))
        return re.search(pattern, self.output(process))

    def wait_until(
        self, condition: Callable[[], bool], poll_seconds: float = 0.005, patience: float = PATIENCE_SECONDS
    ) -> None:
        steps, deadline = self.progress.steps, time.monotonic() + patience
        while True:
            for process in self.processes:
                if process.exitcode:
                    raise Failed(f"{process.name} ended with status {process.exitcode}.\n{self._log(process)}")
            if condition():
                return
            if self.progress.steps != steps:
                steps, deadline = self.progress.steps, time.monotonic() + patience
            if time.monotonic() > deadline:
                logs = "\n".join(map(self._log, self.processes[:3]))
                raise Failed(f"Nothing happened for {patience} s after step {steps}.\n{logs}")
            time.sleep(poll_seconds)

    def result(self, process: BaseProcess) -> Any:
        """Wait for the process, and return what its work returned."""
        self.wait_until(lambda: process.exitcode == 0, poll_seconds=0.05)
        return json.loads((self.folder / f"{process.name}.json").read_text())

    def _log(self, process: BaseProcess) -> str:
        return f"--- {process.name}\n{self.output(process)[-3000:]}"


def family(process: BaseProcess) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        if process.is_alive():
            return [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    return []


def rate(mbit: int) -> str:
    return FULL if mbit == UNLIMITED else f"{mbit}mbit"


@contextmanager
def launch(
    hosts: int = 1, mbit: int | None = None, burst: int | None = None, *, pinned: bool = False
) -> Iterator[Launch]:
    """With a rate, every host has a link of its own. Without one, all processes share this machine.

    A pinned host has a core of its own.
    """
    if pinned and hosts > CORES:
        raise Unavailable(f"needs {hosts} cores")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="paramserver-benchmark-")))
        lan = None if mbit is None else stack.enter_context(closing(Lan(hosts, rate(mbit), burst)))
        started = Launch(folder, lan, pinned)
        try:
            yield started
        finally:
            for process in list(started.processes):
                started.kill(process)
            if log_folder:
                kept = log_folder / time.strftime(f"%H%M%S-{folder.name[-8:]}")
                kept.mkdir(parents=True)
                for log in folder.glob("*.log"):
                    shutil.copy(log, kept)
                for trace in folder.rglob("trace*.json"):
                    named = kept / f"{trace.parent.name}-{trace.name}"
                    print(f"  trace: {shutil.copy(trace, named)}", flush=True)


def in_own_process(work: Callable[[], Any]) -> Any:
    """The harness itself never trains: a process that has started threads cannot be forked safely."""
    with launch() as started:
        return started.result(started.start("process", 0, work))
