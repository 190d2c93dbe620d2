"""What a lost worker and a lost server cost."""

import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median

from benchmarks.bench import Bench, Failed
from benchmarks.cases.exact import paced_job
from benchmarks.cluster import Cluster, Script, cluster
from benchmarks.job import Job
from benchmarks.results import Figures
from benchmarks.timing import Mark
from benchmarks.workloads import REFERENCE

Fault = Callable[[Cluster, int], None]

FAULTS: dict[str, Fault] = {
    "killed": lambda running, machine: running.launch.kill(running.workers[machine]),
    "frozen": lambda running, machine: running.launch.signal(running.workers[machine], signal.SIGSTOP),
    "unplugged": lambda running, machine: running.launch.lan.hosts[running.host_of(machine)].cable("out"),
}


def _stall(job: Job, script: Script, fault: Fault, phase: float) -> tuple[float, float]:
    """Strike a worker in the middle of the roster, `phase` of the way through a step. Gives a normal step too."""
    with cluster(job, script) as running:
        running.start_workers()
        running.wait_for_step(job.warmup - 5)
        shares = [worker["share"] for worker in running.status()["workers"]]
        if len(shares) < len(running.workers) or not all(shares):
            raise Failed("A worker was idle before the fault, so losing it might show nothing.")
        running.wait_for_step(running.launch.progress.steps + 1)
        since, step = time.monotonic(), running.launch.progress.steps + 1
        running.wait_for_step(step)
        time.sleep(phase * (time.monotonic() - since))
        fault(running, job.machines // 2)
        marks = [Mark(*mark) for mark in running.recorded()["marks"]]
    gaps = [end.seconds - start.seconds for start, end in pairwise(marks)]
    normal = median(gaps[: step - 1])
    return max(gaps[step - 1 :]) - normal, normal


def _stalls(bench: Bench, job: Job, script: Script) -> None:
    def thrice(fault: Fault) -> Figures:
        runs = [_stall(job, script, fault, phase) for phase in bench.size([0.1, 0.45, 0.8], [0.45])]
        stalls, normal = zip(*runs, strict=True)
        return {"seconds": median(stalls), "worst": max(stalls), "normal": median(normal)}

    bench.measure({name: partial(thrice, fault) for name, fault in FAULTS.items()})


def stalls(bench: Bench) -> None:
    _stalls(bench, Job(REFERENCE, *bench.size((18, 10), (12, 7)), mbit=1000), Script(join=True, own_host=True))


def stalls_parallel(bench: Bench) -> None:
    job = replace(paced_job(bench, 4, 0.3), steps=15, warmup=12)
    _stalls(bench, job, Script({"shares": "even"}))


def _restarts(job: Job, repeats: int) -> Figures:
    """Kill the server late in each epoch but the first, and start it again on the same folder."""
    epoch_steps = job.steps // (repeats + 2)
    delays = []
    with cluster(job, Script(join=True, own_host=True, epochs=repeats + 2)) as running:
        running.start_workers()
        progress = running.launch.progress
        for epoch in range(1, repeats + 1):
            running.wait_for_step(epoch * epoch_steps + epoch_steps // 2)
            running.launch.wait_until(running.has_checkpoint)
            running.launch.kill(running.server)
            progress.steps = 0
            running.start_server()
            running.wait_for_step(1)
            if progress.first_step == 1:
                raise Failed("The restarted server began again at the first step.")
            delays.append(progress.first_step_at - progress.started_at)
        running.recorded()
    return {"seconds": median(delays), "worst": max(delays)}


def restart(bench: Bench) -> None:
    repeats = bench.size(3, 1)
    bench.measure({"join": partial(_restarts, Job(REFERENCE, bench.size(8, 4) * (repeats + 2), 1, mbit=1000), repeats)})
