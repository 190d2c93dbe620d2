"""paramserver itself: a server and workers that run the loop of a user's script."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from benchmarks.job import Job
from benchmarks.launch import FORK, Launch, launch
from benchmarks.timing import Outcome, Recorder, summarise
from paramserver import join


@dataclass(frozen=True)
class Script:
    """How the script uses paramserver."""

    settings: dict[str, Any] = field(default_factory=dict)
    epochs: int = 1  # The steps are cut into this many epochs, and the server checkpoints after each.
    even_split: bool = False  # Each worker reads an equal part of every batch, whatever its speed.


class Cluster:
    """The server is on host 0, and worker `i` on host `i + 1`."""

    def __init__(self, job: Job, script: Script, started: Launch) -> None:
        self.job, self.script, self.launch = job, script, started
        self.address = f"{started.lan.address(0)}:5555" if started.lan else f"127.0.0.1:{_free_port()}"
        self.token = secrets.token_hex(16)
        self.run_dir = started.folder / "run"
        self.turns = FORK.RawArray("l", job.workers)
        self.server = self.start_server()

    def start_server(self) -> BaseProcess:
        self.server = self.launch.start("server", 0, self._serve)
        return self.server

    def start_worker(self, worker: int, host: int | None = None) -> BaseProcess:
        host = worker + 1 if host is None else host
        return self.launch.start(f"worker-{worker}", host, partial(self._work, worker))

    def start_workers(self) -> list[BaseProcess]:
        return [self.start_worker(worker) for worker in range(self.job.workers)]

    def wait_for_step(self, step: int) -> None:
        self.launch.wait_until(lambda: self.launch.progress.steps >= step)

    def has_checkpoint(self) -> bool:
        return (self.run_dir / "checkpoint.pt").exists()

    def recorded(self) -> dict[str, Any]:
        """Wait for the end of the run, and return the server's record of it."""
        recorded: dict[str, Any] = self.launch.result(self.server)
        return recorded

    def outcome(self) -> Outcome:
        seen, workers = summarise(self.job, self.recorded()), self.job.workers
        return replace(seen, bytes_up=seen.bytes_down / workers, bytes_down=seen.bytes_up / workers)

    def _loaders(self, worker: int) -> list[Any]:
        batches = self.job.even_shares(worker) if self.script.even_split else self.job.batches()
        return [self.job.loader(epoch) for epoch in batches.tensor_split(self.script.epochs)]

    def _serve(self) -> dict[str, Any]:
        loaders = self._loaders(0)
        baseline = _memory()["VmRSS"] - _memory()["RssFile"]
        model, optimizer = self.job.build()
        recorder = Recorder(self.job, model, self.launch)
        schedule = self.job.schedule(optimizer, lambda steps: recorder.mark(steps, run.version), recorder.rewind)
        settings = {"min_workers": self.job.workers, "run_dir": self.run_dir, **self.script.settings}
        with join(
            model,
            optimizer,
            step_scheduler=schedule,
            role="server",
            bind=self.address,
            token=self.token,
            threads=1,
            **settings,
        ) as run:
            for epoch in run.epochs(len(loaders)):
                for _ in run.batches(loaders[epoch], own_data=self.script.even_split):
                    pass
                status = run._status()
        peak = _memory()["VmHWM"] - _memory()["RssFile"]
        return recorder.finish(status=status, peak_bytes=peak - baseline)

    def _work(self, worker: int) -> None:
        loaders = self._loaders(worker)
        model, optimizer = self.job.build()
        schedule = self.job.schedule(optimizer)
        with join(
            model, optimizer, step_scheduler=schedule, role="worker", server=self.address, token=self.token, threads=1
        ) as run:
            for epoch in run.epochs(len(loaders)):
                for batch in run.batches(loaders[epoch], own_data=self.script.even_split):
                    run.step(self.job.backward(model, batch, worker))
                    self.turns[worker] += 1


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _memory() -> dict[str, int]:
    """The kernel's figures for this process, in bytes. RssFile is mapped code and data, which is not the server's."""
    lines = [line.split() for line in Path("/proc/self/status").read_text().splitlines() if line.endswith(" kB")]
    return {name.rstrip(":"): 1024 * int(size) for name, size, _ in lines}


@contextmanager
def cluster(job: Job, script: Script | None = None) -> Iterator[Cluster]:
    """A started server, for cases that start and disturb the workers themselves."""
    with launch(job.workers + 1, job.mbit) as started:
        yield Cluster(job, script or Script(), started)


def train(job: Job, script: Script | None = None) -> Outcome:
    with cluster(job, script) as running:
        running.start_workers()
        return running.outcome()


def codec(outcome: Outcome) -> str:
    """The codec in use at the end of the run, as `--compress` spells it."""
    return str(outcome.details["status"]["compress"])


def staleness(outcome: Outcome) -> str:
    """The mean over the workers, and the largest of any push."""
    workers = outcome.details["status"]["workers"]
    mean = sum(worker["staleness_mean"] for worker in workers) / len(workers)
    return f"{mean:.1f}, at most {max(worker['staleness_max'] for worker in workers)}"
