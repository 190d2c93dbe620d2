"""Machines, links and models that are hard on the planner or the checks."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import models, peers
from benchmarks.bench import Bench, Failed
from benchmarks.cluster import DEFAULTS, Script, cluster, train
from benchmarks.job import Job
from benchmarks.launch import rate
from benchmarks.results import FIRST_STEPS, Figures
from benchmarks.workloads import SHORT_REFERENCE, paced_for, short_loss

DIP_MBIT, DIP_SECONDS = 2, 2
NARROW = 128
"""So that a paced step on 1 Gbit is nearly all computing, and every equal machine is worth using."""
ANSWERS = 5
"""A worker is used again from the first of this many answers, with no rest between them."""


def slow_machine(bench: Bench) -> None:
    """The same batches on two equal machines, and with a third that is 60 times slower."""
    two = Job(paced_for(2, 0.2, NARROW), *bench.size((80, FIRST_STEPS), (5, 3)), mbit=1000)
    three = replace(two, machines=3, slowdown=bench.size(60, 3))
    bench.measure({"two": partial(train, two, DEFAULTS), "three": partial(train, three, DEFAULTS)})


def _dip(job: Job, patience: float) -> Figures:
    machine = job.machines - 1

    def worker() -> dict[str, Any]:
        found = [each for each in running.status()["workers"] if each["name"] == running.name_of(machine)]
        return found[0] if found else {"share": 0, "pushes": 0, "unused": "it has no connection"}

    with cluster(job, DEFAULTS) as running:
        running.start_workers()
        running.wait_for_step(job.warmup)
        if (usual := worker())["unused"] or not usual["share"]:
            raise Failed("The worker was idle before the dip, so the dip would show nothing.")
        host = running.launch.lan.hosts[machine]
        host.rate(rate(DIP_MBIT))
        time.sleep(DIP_SECONDS)
        host.rate(rate(job.mbit))
        ended, pushes, since, used = time.monotonic(), worker()["pushes"], None, False
        while not used and time.monotonic() - ended < patience:
            time.sleep(0.2)
            now = worker()
            if now["unused"] or now["share"] < usual["share"] / 2 or now["pushes"] < pushes:
                pushes, since = now["pushes"], None
            elif now["pushes"] > pushes:
                since, used = since or time.monotonic(), now["pushes"] >= pushes + ANSWERS
        seconds = (since if used else time.monotonic()) - ended
        running.launch.progress.enough = True
        running.recorded()
    return {"seconds": seconds, "used": used}


def dip(bench: Bench) -> None:
    job = Job(paced_for(3, 0.3, NARROW), 1000, bench.size(FIRST_STEPS, 5), machines=3, mbit=1000)
    bench.measure({"parallel": partial(_dip, job, bench.size(30, 2))})


def many_tensors(bench: Bench) -> None:
    """With even shares, since a call that stays on the server need not be checked."""
    model, evaluate = partial(models.deep, 32, bench.size(499, 20)), partial(short_loss, samples=32)
    workload = replace(SHORT_REFERENCE, model=model, evaluate=evaluate, batch_size=64)
    job = Job(workload, *bench.size((FIRST_STEPS + 9, FIRST_STEPS), (5, 3)), mbit=1000)
    script = Script({"shares": "even"})
    bench.measure({"parallel": partial(train, job, script), "one-process": partial(peers.one_process, job)})
