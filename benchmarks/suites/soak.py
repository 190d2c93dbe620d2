"""A long run with many workers coming and going: does the server's use of the machine level off?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import psutil

from benchmarks import peers
from benchmarks.cluster import Cluster, Script
from benchmarks.job import Job, mlp
from benchmarks.lan import UNLIMITED
from benchmarks.launch import launch
from benchmarks.report import Bench, Case, Row, Table
from benchmarks.timing import scores

# How far the last quarter's median may exceed the second's. One worker more or less may hold a few files.
ALLOWED_GROWTH = {"memory, MB": 2, "threads": 0, "open files": 4}


def _soak(job: Job, script: Script, churn_every: int) -> dict[str, Any]:
    """Half of the workers share the server's host and its memory, and half come over the socket."""
    samples: list[dict[str, float]] = []
    with launch(2, UNLIMITED) as started:
        running = Cluster(job, script, started)
        server = psutil.Process(running.server.pid)
        workers = [running.start_worker(worker, host=worker % 2) for worker in range(job.workers)]
        for turn, step in enumerate(range(churn_every, job.steps - churn_every + 1, churn_every)):
            running.wait_for_step(step)
            usage = [server.memory_info().rss / 1e6, server.num_threads(), server.num_fds()]
            samples.append({"updates": started.progress.steps, **dict(zip(ALLOWED_GROWTH, usage, strict=True))})
            worker = turn % job.workers
            started.kill(workers[worker])
            workers[worker] = running.start_worker(worker, host=worker % 2)
        return {"samples": samples, "outcome": running.outcome()}


def churn(mode: str, batch_size: int, bench: Bench) -> Iterator[Row | Table]:
    workers, steps, epochs, churn_every = bench.size((32, 20_000, 20, 100), (4, 360, 2, 40))
    job = Job(replace(mlp(16), batch_size=batch_size), steps, churn_every, workers, UNLIMITED, mark_every=churn_every)
    seen = bench.once(mode, partial(_soak, job, Script({"mode": mode}, epochs), churn_every))
    plain = bench.once(f"one process, batches of {batch_size}", partial(peers.one_process, job))
    samples, quarter = seen["samples"], len(seen["samples"]) // 4
    for name, allowed in ALLOWED_GROWTH.items():
        early = median(sample[name] for sample in samples[quarter : 2 * quarter])
        late = median(sample[name] for sample in samples[-quarter:])
        yield Row(
            f"`{mode}`, {workers} workers, {steps:,} updates, {len(samples)} replaced: the server's {name}",
            f"last quarter: {late:.4g}",
            f"second quarter: {early:.4g}",
            f"{late - early:+.3g}",
            f"at most +{allowed}",
            late - early <= allowed,
            scores(seen["outcome"], plain),
        )
    shown = [*samples[: -1 : max(1, len(samples) // 10)], samples[-1]]
    rows = [[f"{value:,.0f}" if name != "memory, MB" else f"{value:.1f}" for name, value in s.items()] for s in shown]
    notes = f"An update took {seen['outcome'].time}."
    yield Table(f"The server over time, `{mode}`", [name[0].upper() + name[1:] for name in samples[0]], rows, notes)


# A share has two samples or more. To keep 32 workers busy `sync` needs 64 in a batch, and so takes far longer.
CASES: dict[str, Case] = {"churn-async": partial(churn, "async", 8), "churn-sync": partial(churn, "sync", 64)}
