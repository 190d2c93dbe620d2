"""Workers that stay, and a LoRA model with 540 MB of frozen weights: what a first and a second run cost them."""

import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import psutil

import paramserver
from benchmarks import ordinary
from benchmarks.bench import Bench
from benchmarks.cluster import DEFAULTS, Parallel, command
from benchmarks.job import Machines
from benchmarks.launch import Launch, launch
from benchmarks.results import Figures
from benchmarks.turns import training_steps
from paramserver.core.holdings import Standing
from paramserver.parallel import startup

MBIT = 1000


class OneRun(Parallel):
    """It ends once its workers hold the model, or with `helped` once one has computed a share."""

    def __init__(self, workload: ordinary.Ordinary, started: Launch, workers: int, *, helped: bool) -> None:
        super().__init__(Machines(machines=1 + workers), DEFAULTS, started)
        self._workload, self._helped = workload, helped
        self.settings["min_workers"] = None

    def loop(self) -> dict[str, Any]:
        model, optimizer = self._workload.copy()
        steps = training_steps(self._workload, paramserver.parallel(model), optimizer)
        began, workforce, seconds = time.perf_counter(), startup.current.workforce, []
        ready: float | None = None
        for step in count(1):
            at = time.perf_counter() - began
            holders = [each.targets.values() for each in list(workforce._dispatcher.holdings.of.values())]
            loaded = sum(any(target.standing is Standing.LOADED for target in each) for each in holders)
            ready = ready or (at if loaded == self.job.machines - 1 else None)
            seconds.append(next(steps).seconds)
            self.launch.progress.steps += step < 200
            if any(each.samples for each in workforce.accounting.monitor.workers.values()) if self._helped else ready:
                break
        return {"seconds": at, "ready_seconds": ready, "steps": step, "step_seconds": min(seconds)}

    def measured(self) -> Figures:
        home = self.launch.lan.hosts[0]
        before = home.bytes()[0]
        self.start_server()
        figures = self.launch.result(self.server)
        (self.launch.folder / "server.log").rename(self.launch.folder / f"server-{time.monotonic():.0f}.log")
        frozen = sum(each.nbytes for each in self._workload.original().parameters() if not each.requires_grad)
        return figures | {"copies": (home.bytes()[0] - before) / frozen, "frozen_bytes": frozen}


def _standing_workers(started: Launch, workers: int) -> list[psutil.Process]:
    asking = started.start("key", 0, partial(command, "key"))
    started.result(asking)
    variables = {"PARAMSERVER_TRUST": started.output(asking).strip()}
    work, processes = partial(command, "worker", "--server", started.lan.hosts[0].ip), []
    for host in range(1, 1 + workers):
        cache = {"PARAMSERVER_CACHE_DIR": str(started.folder / f"cache-{host}")}
        processes.append(started.start(f"worker-{host}", host, work, variables | cache))
    for process in processes:
        started.wait_for(process, "Ready to compute")
    return processes


def _one_worker(workload: ordinary.Ordinary) -> Figures:
    with launch(2, MBIT, pinned=True) as started:
        [worker] = _standing_workers(started, 1)
        first = OneRun(workload, started, 1, helped=True).measured()
        started.wait_for(worker, "(?s)The run is over.*Ready to compute")
        second = OneRun(workload, started, 1, helped=True).measured()

        third = OneRun(workload, started, 1, helped=False)
        third.job = Machines(machines=3)  # So that it goes on.
        third.start_server()
        started.wait_for(third.server, "is spread|are spread|mostly stays")
        [child], began = psutil.Process(worker.pid).children(), time.monotonic()
        pausing = [sys.executable, "-m", "paramserver", "pause"]
        started.start(
            "pause", 1, partial(subprocess.call, pausing), {"PARAMSERVER_CACHE_DIR": str(started.folder / "cache-1")}
        )
        started.wait_until(lambda: not child.is_running())
        return {"first": first, "second": second, "pause_seconds": time.monotonic() - began}


def _two_workers(workload: ordinary.Ordinary) -> Figures:
    with launch(3, MBIT) as started:
        _standing_workers(started, 2)
        return OneRun(workload, started, 2, helped=False).measured()


def standing(bench: Bench) -> None:
    sizes = bench.size({"n_layer": 14, "vocab_size": 45_600}, {"n_layer": 1, "vocab_size": 4096})
    workload = replace(ordinary.WORKLOADS["lora"], build=partial(ordinary.lora, **sizes))
    workload.original()
    bench.measure({"one-worker": partial(_one_worker, workload), "two-workers": partial(_two_workers, workload)})
