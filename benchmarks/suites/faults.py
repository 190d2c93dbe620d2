"""Uneven machines and crashes: what a slow worker, a lost worker and a lost server cost."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from multiprocessing.process import BaseProcess
from statistics import median

from benchmarks import peers
from benchmarks.cluster import Cluster, Script, cluster, train
from benchmarks.job import REFERENCE, Job
from benchmarks.report import Bench, Case, Failed, Row
from benchmarks.timing import Mark, scores

MBIT = 1000


def slow_worker(bench: Bench) -> Iterator[Row]:
    # A large batch, so that compute dominates.
    workload = replace(REFERENCE, batch_size=bench.size(2048, 512))
    job = Job(workload, *bench.size((28, 10), (6, 4)), slowdown=4)
    ours = bench.once("slow worker", partial(train, job))
    others = {"an even split": partial(train, job, Script(even_split=True)), "DDP": partial(peers.ddp, job)}
    for name, measure in others.items():
        peer = bench.once(f"slow worker, {name}", measure)
        speedup = peer.ms / ours.ms
        yield Row(
            "one of two workers 4 times slower",
            ours.time,
            f"{name}: {peer.time}",
            f"{speedup:.2f} times as fast",
            "at least 2",
            speedup >= 2,
            scores(ours, peer),
        )


Fault = Callable[[Cluster, BaseProcess], None]


def _kill(running: Cluster, worker: BaseProcess) -> None:
    running.launch.kill(worker)


def _freeze(running: Cluster, worker: BaseProcess) -> None:
    assert worker.pid
    os.kill(worker.pid, signal.SIGSTOP)


def _unplug(running: Cluster, worker: BaseProcess) -> None:
    assert running.launch.lan
    running.launch.lan.unplug(running.job.workers)


def _stall(job: Job, fault: Fault, phase: float) -> dict[str, float]:
    """Strike the last worker `phase` of the way through a step, and find the longest wait for an update after it."""
    with cluster(job) as running:
        victim = running.start_workers()[-1]
        running.wait_for_step(job.warmup - 3)
        since, turns = time.monotonic(), running.turns[-1]
        running.wait_for_step(job.warmup)
        if running.turns[-1] == turns:
            raise Failed("The worker was idle before the fault, so losing it would show nothing.")
        time.sleep(phase * (time.monotonic() - since) / 3)
        fault(running, victim)
        recorded = running.recorded()
    gaps = [Mark(*end).seconds - Mark(*start).seconds for start, end in pairwise(recorded["marks"])]
    normal = median(gaps[: job.warmup - 1])
    return {"normal": normal, "stall": max(gaps[job.warmup - 1 :]) - normal, "score": recorded["curve"][-1][-1]}


def lost_worker(name: str, fault: Fault, bench: Bench) -> Iterator[Row]:
    job = Job(REFERENCE, *bench.size((18, 10), (9, 5)), mbit=MBIT)
    runs = bench.once(name, lambda: [_stall(job, fault, phase) for phase in bench.size([0.1, 0.45, 0.8], [0.45])])
    plain = bench.once("one process", partial(peers.one_process, job))
    stalls = [run["stall"] for run in runs]
    yield Row(
        f"a worker is {name}, 1 Gbit",
        f"stalls {median(stalls):.2f} s, at worst {max(stalls):.2f}",
        f"a normal step: {median(run['normal'] for run in runs):.2f} s",
        target="at most 1 s beyond it",
        met=max(stalls) <= 1,
        accuracy=f"{min(run['score'] for run in runs):.2f} / one process {scores(plain)}",
    )


def _restarts(job: Job, repeats: int) -> dict[str, list[float]]:
    """Kill the server late in each epoch but the first, and start it again on the same folder."""
    epoch_steps = job.steps // (repeats + 2)
    delays = []
    with cluster(job, Script(epochs=repeats + 2)) as running:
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
        return {"delays": delays, "score": [running.outcome().score]}


def lost_server(bench: Bench) -> Iterator[Row]:
    repeats = bench.size(3, 1)
    job = Job(REFERENCE, bench.size(8, 4) * (repeats + 2), 1, mbit=MBIT)
    seen = bench.once("restarts", partial(_restarts, job, repeats))
    plain = bench.once("one process, as long as the restarts", partial(peers.one_process, job))
    delays = seen["delays"]
    yield Row(
        "the server is killed, 1 Gbit",
        f"updates {median(delays):.2f} s after `join`, at worst {max(delays):.2f}",
        target="at most 3 s",
        met=max(delays) <= 3,
        accuracy=f"{seen['score'][0]:.2f} / one process {scores(plain)}",
    )


CASES: dict[str, Case] = {
    "slow-worker": slow_worker,
    "killed": partial(lost_worker, "killed", _kill),
    "frozen": partial(lost_worker, "frozen", _freeze),
    "unplugged": partial(lost_worker, "unplugged", _unplug),
    "restart": lost_server,
}
