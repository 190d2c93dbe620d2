"""A long run with many workers coming and going: does the server's use of the machine level off?"""

from dataclasses import replace
from functools import partial
from statistics import median

import psutil

from benchmarks.bench import Bench
from benchmarks.cluster import Join, Script
from benchmarks.job import UNLIMITED, Job
from benchmarks.launch import launch
from benchmarks.results import Figures
from benchmarks.workloads import mlp


def _soak(job: Job, script: Script) -> Figures:
    """Half of the workers share the server's host and its memory, and half come over the socket."""
    readings = []
    with launch(2, UNLIMITED) as started:
        running = Join(job, script, started)
        running.start_server()
        server = psutil.Process(running.server.pid)
        for worker in range(job.machines):
            running.start_worker(worker, host=worker % 2)
        for turn, step in enumerate(range(job.mark_every, job.steps - job.mark_every + 1, job.mark_every)):
            running.wait_for_step(step)
            readings.append((server.memory_info().rss / 1e6, server.num_threads(), server.num_fds()))
            worker = turn % job.machines
            started.kill(running.workers[worker])
            running.start_worker(worker, host=worker % 2)
        running.recorded()
    quarter = len(readings) // 4
    return {
        name: [median(series[quarter : 2 * quarter]), median(series[-quarter:])]
        for name, series in zip(("megabytes", "threads", "files"), zip(*readings, strict=True), strict=True)
    }


def churn(bench: Bench) -> None:
    workers, steps, epochs, every = bench.size((32, 20_000, 20, 100), (4, 360, 2, 40))
    # A share has two samples or more. To keep 32 workers busy `sync` needs 64 in a batch, and so takes far longer.
    for mode, batch_size in (("async", 8), ("sync", 64)):
        workload = replace(mlp(16), batch_size=batch_size)
        job = Job(workload, steps, every, machines=workers, mbit=UNLIMITED, mark_every=every)
        bench.measure({mode: partial(_soak, job, Script({"mode": mode}, join=True, epochs=epochs))})
