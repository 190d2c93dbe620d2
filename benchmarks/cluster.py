"""paramserver itself, as a user would run it: a `parallel` script with bare workers, or a `join` script everywhere."""

import json
import secrets
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import mean
from typing import Any

from torch import nn

import paramserver
from benchmarks.job import Job, Machines
from benchmarks.launch import FORK, Launch, family, launch
from benchmarks.results import FIRST_STEPS, Figures
from benchmarks.timing import Mark, Recorder, summarise
from paramserver.launch import cli

SCRIPT = Path(__file__).with_name("script.py")
server_script: Callable[[], None]


@dataclass(frozen=True)
class Script:
    """How paramserver is used."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # None leaves one at its default.
    join: bool = False
    direct: bool = False  # Firewalls keep the workers from reaching each other, so that they form no chain.
    # Each process trains inside this, which gives figures of its own to add to the server's or the first worker's.
    probe: Callable[[], AbstractContextManager[Figures]] = lambda: nullcontext({})
    # The rest is for `join`.
    own_host: bool = False  # The server has a host to itself. Never beside DDP, which has no such machine.
    epochs: int = 1  # The steps are cut into this many epochs, and the server checkpoints after each.
    even_split: bool = False  # Each worker reads an equal part of every batch, whatever its speed.


DEFAULTS = Script(dict.fromkeys(("min_workers", "threads", "page")))


def memory_of(pid: int | str = "self") -> dict[str, int]:
    """The kernel's figures, in bytes, less mapped code and data."""
    lines = [line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.endswith(" kB")]
    sizes = {name.rstrip(":"): 1024 * int(size) for name, size, _ in lines}
    return {name: sizes.get(key, 0) - sizes.get("RssFile", 0) for name, key in (("now", "VmRSS"), ("peak", "VmHWM"))}


def command(*words: object) -> None:
    if status := cli.main([str(word) for word in words]):
        sys.exit(status)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Cluster(ABC):
    """The server is on host 0. Workers are numbered by the machine that they stand for."""

    first_worker: int
    credentials: list[str]
    """The options by which a command reaches the server."""

    def __init__(self, job: Machines, script: Script, started: Launch) -> None:
        self.job, self.script, self.launch = job, script, started
        self.address = f"{started.lan.hosts[0].ip}:5555" if started.lan else f"127.0.0.1:{free_port()}"
        self.run_dir = started.folder / "run"
        self.settings = {"bind": self.address, "threads": 1, "page": "off", **script.settings}
        self.settings |= {"trace": True} if started.traced else {}
        self.workers: dict[int, BaseProcess] = {}
        self.inspected: Figures = {}

    @abstractmethod
    def _serve(self) -> dict[str, Any]: ...

    @abstractmethod
    def _work(self, machine: int) -> Figures | None: ...

    def start_server(self) -> None:
        self.server = self.launch.start("server", 0, self._serve, self.job.slowness(0))

    def host_of(self, machine: int) -> int:
        return machine + self.script.own_host

    def start_worker(self, machine: int, host: int | None = None) -> None:
        host = self.host_of(machine) if host is None else host
        work = partial(self._work, machine)
        self.workers[machine] = self.launch.start(f"worker-{machine}", host, work, self.job.slowness(machine))

    def start_workers(self) -> None:
        for machine in range(self.first_worker, self.job.machines):
            self.start_worker(machine)

    def wait_for_step(self, step: int) -> None:
        self.launch.wait_until(lambda: self.launch.progress.steps >= step)

    def hold(self) -> None:
        """On the server, after the last step: keep the run open while it is inspected."""
        self.launch.progress.trained = True
        while not self.launch.progress.inspected:
            time.sleep(0.01)

    def status(self) -> dict[str, Any]:
        asking = self.launch.start("status", 0, partial(command, "status", "--json", *self.credentials))
        self.launch.result(asking)
        printed = self.launch.output(asking)
        (self.launch.folder / "status.log").unlink()
        return json.loads(printed)

    def recorded(self) -> dict[str, Any]:
        """Wait for the end of the run, and return the server's record of it."""
        self.launch.wait_until(lambda: self.launch.progress.trained, poll_seconds=0.1)
        status = self.status()
        self.inspected = {"codec": status["compress"]}
        if workers := status["workers"]:
            peaks = [memory_of(member.pid)["peak"] for worker in self.workers.values() for member in family(worker)]
            shares = [0 if each["unused"] else each["share"] for each in workers]
            self.inspected |= {"worker_bytes": max(peaks, default=0), "shares": shares}
        if self.settings.get("mode") == "async":
            self.inspected["staleness"] = mean(each["staleness_mean"] for each in workers)
            self.inspected["most_stale"] = max(each["staleness_max"] for each in workers)
        self.launch.progress.inspected = True
        return self.launch.result(self.server)

    def figures(self) -> Figures:
        return summarise(self.job, self.recorded()) | self.inspected


class Parallel(Cluster):
    """The server computes too, so it stands for machine 0."""

    first_worker = 1

    def start_server(self) -> None:
        super().start_server()
        key = self.launch.wait_for(self.server, r"paramserver worker .*--trust '?([^\s']+)'?\s")[1]
        self.credentials = ["--server", self.address, "--trust", key]

    def start_workers(self) -> None:
        super().start_workers()
        self.launch.wait_until(lambda: len(self.status()["workers"]) == len(self.workers), poll_seconds=0.1)
        self.launch.progress.connected = True

    def name_of(self, machine: int) -> str:
        return f"machine-{machine}"

    def _work(self, machine: int) -> Figures:
        baseline = memory_of()["now"]
        command("worker", "--once", "--threads", 1, "--name", self.name_of(machine), *self.credentials)
        return {"bytes": memory_of()["peak"] - baseline}

    def _serve(self) -> dict[str, Any]:
        global server_script
        recorded: dict[str, Any] = {}

        def server_script() -> None:
            recorded.update(self.loop())

        settings = {"min_workers": self.job.machines - 1, **self.settings}
        flags = {f"--{name.replace('_', '-')}": value for name, value in settings.items() if value is not None}
        command("server", *(flag if value is True else f"{flag}={value}" for flag, value in flags.items()), SCRIPT)
        return recorded

    def parallel(self, model: nn.Module, **settings: Any) -> nn.Module:
        """The one line. The first step then waits until the workers have connected, as those that stay would have."""
        model = paramserver.parallel(model, **settings)
        while not self.launch.progress.connected:
            time.sleep(0.01)
        return model

    def figures(self) -> Figures:
        recorded = self.recorded()
        figures = summarise(self.job, recorded) | self.inspected
        if self.job.warmup == FIRST_STEPS:
            ends = [0, *(Mark(*mark).seconds for mark in recorded["marks"][:FIRST_STEPS])]
            figures["first_ms"] = [round(1000 * (end - start)) for start, end in pairwise(ends)]
        return figures

    def loop(self) -> dict[str, Any]:
        baseline = memory_of()["now"]
        model, optimizer = self.job.build()
        model = self.parallel(model)
        recorder = Recorder(self.job, model, self.launch)
        with self.script.probe() as probed:
            for step in self.job.loop(model, optimizer, self.job.batches()):
                recorder.mark(step)
                if self.launch.progress.enough:
                    break
        peak = memory_of()["peak"] - baseline
        self.hold()
        return recorder.finish(server_bytes=peak, **probed)


class Join(Cluster):
    """The server only holds the weights, and shares machine 0 with a worker."""

    first_worker = 0

    def __init__(self, job: Job, script: Script, started: Launch) -> None:
        super().__init__(job, script, started)
        self.token = secrets.token_hex(16)
        self.turns = FORK.RawArray("l", job.machines)
        self.credentials = ["--server", self.address, "--token", self.token]

    def has_checkpoint(self) -> bool:
        return (self.run_dir / "checkpoint.pt").exists()

    def _loaders(self, machine: int) -> list[Any]:
        batches = self.job.even_shares(machine) if self.script.even_split else self.job.batches()
        return [self.job.loader(epoch) for epoch in batches.tensor_split(self.script.epochs)]

    def _serve(self) -> dict[str, Any]:
        loaders = self._loaders(0)
        baseline = memory_of()["now"]
        model, optimizer = self.job.build()
        recorder = Recorder(self.job, model, self.launch)
        schedule = self.job.schedule(optimizer, lambda steps: recorder.mark(steps, run.version), recorder.rewind)
        settings = {"min_workers": self.job.machines, "run_dir": self.run_dir, "token": self.token, **self.settings}
        with paramserver.join(model, optimizer, step_scheduler=schedule, role="server", **settings) as run:
            for epoch in run.epochs(len(loaders)):
                for _ in run.batches(loaders[epoch], own_data=self.script.even_split):
                    pass
                if epoch == len(loaders) - 1:
                    self.hold()
        return recorder.finish(server_bytes=memory_of()["peak"] - baseline)

    def _work(self, machine: int) -> Figures:
        loaders = self._loaders(machine)
        model, optimizer = self.job.build()
        settings = {"role": "worker", "server": self.address, "token": self.token, "threads": 1}
        schedule = self.job.schedule(optimizer)
        with (
            self.script.probe() as probed,
            # That is how a worker's script ends with its run.
            suppress(SystemExit),
            paramserver.join(model, optimizer, step_scheduler=schedule, **settings) as run,
        ):
            for epoch in run.epochs(len(loaders)):
                for batch in run.batches(loaders[epoch], own_data=self.script.even_split):
                    run.step(self.job.backward(model, batch))
                    self.turns[machine] += 1
        return probed


@contextmanager
def cluster(job: Job, script: Script) -> Iterator[Cluster]:
    """A started server, for cases that start and disturb the workers themselves."""
    with launch(job.machines + script.own_host, job.mbit, job.burst) as started:
        for host in started.lan.hosts[1:] if script.direct else []:
            host.firewall("reject")
        running = (Join if script.join else Parallel)(job, script, started)
        running.start_server()
        yield running


def train(job: Job, script: Script | None = None) -> Figures:
    with cluster(job, script or Script()) as running:
        running.start_workers()
        return running.figures()
