"""What the server spends as machines are added: bytes, processor time and memory."""

from dataclasses import replace
from functools import partial

import psutil

from benchmarks import models
from benchmarks.bench import Bench, Failed
from benchmarks.cases.exact import paced_job
from benchmarks.cluster import Script, train
from benchmarks.job import UNLIMITED, Job
from benchmarks.results import Figures
from benchmarks.workloads import SHORT_REFERENCE, adam, short_loss
from paramserver.protocol.transport.transfers import CHUNK
from testbed import Unavailable
from testbed.lan import LARGE_BURST

# The server with Adam and a checkpoint, and two workers that each hold weights, gradients and two buckets.
COPIES_IN_ALL = 17


def three_machines(bench: Bench) -> None:
    """The fewest with a chain, to set beside `paced-4` and `paced-8`."""
    bench.measure({"parallel": lambda: train(paced_job(bench, 3, 1.0)) | {"chunk_bytes": CHUNK}})


def push(bench: Bench) -> None:
    """Every worker pushes directly and unpacked in every update, so two sizes of cluster give the cost of one push."""
    for codec in ("none", "lowrank"):
        script = Script({"compress": codec}, join=True, off=("PACKING", "CHAIN"), own_host=True, even_split=True)
        for workers in (2, 8):
            job = Job(
                replace(SHORT_REFERENCE, batch_size=4 * workers), *bench.size((19, 4), (3, 1)), workers, UNLIMITED
            )
            bench.measure({f"{codec}-{workers}": partial(train, job, script)})


def _with_size(job: Job, script: Script) -> Figures:
    figures = train(job, script)
    if not all(figures["shares"]):
        raise Failed("A worker had no share, so the figures would be those of fewer machines.")
    return figures | {"weight_bytes": job.workload.weight_bytes()}


def memory(bench: Bench) -> None:
    """Ten times the reference model, so that one more copy of it stands out. No worker is left out for its link."""
    for machines in (3, bench.size(8, 4)):
        workload = replace(SHORT_REFERENCE, model=partial(models.mlp, bench.size(3940, 256)), batch_size=4 * machines)
        job = Job(workload, 7, 4, machines, 1000, burst=LARGE_BURST)
        bench.measure({f"parallel-{machines}": partial(_with_size, job, Script(off=("TRUE_COST",)))})


def gigabyte(bench: Bench) -> None:
    """Over sockets. The first epoch's checkpoint is written while the second trains."""
    model, evaluate = partial(models.deep, bench.size(4096, 256)), partial(short_loss, samples=32)
    workload = replace(SHORT_REFERENCE, model=model, evaluate=evaluate, optimizer=adam(1e-6), batch_size=16)
    if psutil.virtual_memory().available < (needed := COPIES_IN_ALL * workload.weight_bytes()):
        raise Unavailable(f"needs {needed / 1e9:.0f} GB of free memory")
    script = Script(join=True, own_host=True, epochs=2, even_split=True)
    bench.measure({"join": partial(_with_size, Job(workload, 4, 1, 2, UNLIMITED), script)})
