"""Exact training beside DDP on the same machines, and beside one of them alone."""

from dataclasses import replace
from functools import partial

from benchmarks import models, peers, pretrained
from benchmarks.bench import CORES, Bench
from benchmarks.cluster import Script, train
from benchmarks.job import Job
from benchmarks.workloads import RESNET, SHORT_REFERENCE, Workload, paced_for
from testbed.lan import LARGE_BURST

PACED_MBIT = 200
SWITCHES = {"packing": "PACKING", "chain": "CHAIN", "overlap": "OVERLAP", "true-cost": "TRUE_COST"}


def paced_job(bench: Bench, machines: int, seconds: float) -> Job:
    """The timed steps come after the check of the eighth call, and before that of the sixteenth."""
    steps, warmup = (31, 16) if seconds < 0.1 else (14, 8)
    steps, warmup, seconds = bench.size((steps, warmup, seconds), (5, 3, seconds / 5))
    return Job(paced_for(machines, seconds), steps, warmup, machines, PACED_MBIT, burst=LARGE_BURST)


def _last(steps: int, job: Job) -> Job:
    """The same training, of which only the end is timed. A peer's warm-up is quick."""
    return replace(job, warmup=max(job.warmup, job.steps - steps))


def paced(machines: int, seconds: float, bench: Bench) -> None:
    job = paced_job(bench, machines, seconds)
    bench.measure(
        {
            "parallel": partial(train, job),
            "ddp": partial(peers.ddp, _last(6, job)),
            "one-process": partial(peers.one_process, _last(3, job) if seconds > 0.1 else job),
        }
    )


def uneven(bench: Bench) -> None:
    job = replace(paced_job(bench, 4, 1.0), slowdown=4)
    bench.measure({"parallel": partial(train, job), "ddp": partial(peers.ddp, _last(3, job))})


def paced_join(bench: Bench) -> None:
    bench.measure({"join": partial(train, paced_job(bench, 4, 1.0), Script(join=True))})


def parts(bench: Bench) -> None:
    """`paced-4-short` with one change off at a time, and with all four off."""
    off = {f"no-{name}": (switch,) for name, switch in SWITCHES.items()} | {"none": tuple(SWITCHES.values())}
    # Without a change the gain may be small enough for the server to time itself alone, which is over by step 20.
    steps, warmup = bench.size((29, 20), (5, 3))
    job = replace(paced_job(bench, 4, 0.3), steps=steps, warmup=warmup)
    bench.measure({name: partial(train, job, Script(off=switches)) for name, switches in off.items()})


def one_machine(bench: Bench) -> None:
    job = Job(SHORT_REFERENCE, *bench.size((120, 32), (6, 3)))
    contenders = {
        "parallel": partial(train, job),
        "ddp": partial(peers.ddp, job),
        "one-process": partial(peers.one_process, job, CORES),
    }
    bench.measure(contenders, launches=3)


def slow_links(bench: Bench) -> None:
    """The reference workload computes so little that a second machine cannot help."""
    jobs = {
        name: Job(SHORT_REFERENCE, *bench.size((110, 32), (6, 3)), mbit=mbit)
        for name, mbit in (("1gbit", 1000), ("100mbit", 100))
    }
    ours = {f"parallel-{name}": partial(train, job) for name, job in jobs.items()}
    bench.measure(ours | {"one-process": partial(peers.one_process, jobs["1gbit"])}, launches=3)
    timed = {"1gbit": 30, "100mbit": 3}
    bench.measure({f"ddp-{name}": partial(peers.ddp, _last(timed[name], job)) for name, job in jobs.items()})


def _real(bench: Bench, workload: Workload) -> None:
    """Two machines on 1 Gbit, so that each has a core. The timed steps come after the server has timed itself alone."""
    job = Job(workload, *bench.size((30, 18), (4, 2)), mbit=1000)
    bench.measure(
        {
            "parallel": partial(train, job),
            "ddp": partial(peers.ddp, job),
            "one-process": partial(peers.one_process, job),
        }
    )


def resnet(bench: Bench) -> None:
    _real(bench, bench.size(RESNET, replace(RESNET, model=partial(models.resnet18, 8))))


def finetune(bench: Bench) -> None:
    _real(bench, pretrained.finetune())
