"""Exact training on more machines than there are cores, where sleeps stand in for computing, and on one machine."""

from dataclasses import replace
from functools import partial

from benchmarks import peers
from benchmarks.bench import CORES, Bench
from benchmarks.cluster import DEFAULTS, Script, train
from benchmarks.job import Job
from benchmarks.results import FIRST_STEPS, LINKS
from benchmarks.workloads import SHORT_REFERENCE, paced_for
from testbed.lan import LARGE_BURST

PACED_MBIT = 200
SWING = 0.3


def paced_job(bench: Bench, machines: int, seconds: float) -> Job:
    steps, warmup, seconds = bench.size((14, 8, seconds), (5, 3, seconds / 5))
    return Job(paced_for(machines, seconds), steps, warmup, machines=machines, mbit=PACED_MBIT, burst=LARGE_BURST)


def _last(steps: int, job: Job) -> Job:
    """The same training, of which only the end is timed. A peer's warm-up is quick."""
    return replace(job, warmup=max(job.warmup, job.steps - steps))


def swinging(machines: int, slowdown: float, bench: Bench) -> None:
    """DDP is timed on the same steps, so it meets the same speeds."""
    steps, warmup = bench.size((FIRST_STEPS + 9, FIRST_STEPS), (5, 3))
    job = replace(paced_job(bench, machines, 1.0), steps=steps, warmup=warmup, slowdown=slowdown, swing=SWING)
    job = replace(job, mbit=LINKS["1gbit"], workload=replace(job.workload, loss=lambda model, batch: model(*batch)))
    bench.measure(
        {
            "parallel": partial(train, job, DEFAULTS),
            "ddp": partial(peers.ddp, job),
            "one-process": partial(peers.one_process, _last(1, job)),
        }
    )


def paced(machines: int, seconds: float, bench: Bench) -> None:
    job = paced_job(bench, machines, seconds)
    bench.measure(
        {
            "parallel": partial(train, job),
            "ddp": partial(peers.ddp, _last(6, job)),
            "one-process": partial(peers.one_process, _last(1, job)),
        }
    )


def uneven(bench: Bench) -> None:
    job = replace(paced_job(bench, 4, 1.0), slowdown=4)
    bench.measure({"parallel": partial(train, job), "ddp": partial(peers.ddp, _last(3, job))})


def paced_join(bench: Bench) -> None:
    bench.measure({"join": partial(train, paced_job(bench, 4, 1.0), Script(join=True))})


def one_machine(bench: Bench) -> None:
    job = Job(SHORT_REFERENCE, *bench.size((120, 32), (6, 3)))
    contenders = {
        "parallel": partial(train, job),
        "ddp": partial(peers.ddp, job),
        "one-process": partial(peers.one_process, job, CORES),
    }
    bench.measure(contenders, launches=3)
