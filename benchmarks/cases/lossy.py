"""Compression beside DDP's, and local steps beside post-local SGD. The MLP trains to the end, on the link itself."""

from functools import partial

from benchmarks import peers, pretrained
from benchmarks.bench import Bench
from benchmarks.cluster import Script, train
from benchmarks.job import LOCAL_STEPS, Job
from benchmarks.workloads import BY_INDEX, REFERENCE_STEPS

RANKS = (2, 4, 8)
COMPRESSED = Script({"compress": "auto", "shares": "even"})


def _job(bench: Bench, quick_steps: int, quick_warmup: int) -> Job:
    steps, warmup = bench.size((REFERENCE_STEPS, 2 * LOCAL_STEPS), (quick_steps, quick_warmup))
    return Job(BY_INDEX, steps, warmup, mbit=100, snapshot_every=warmup)


def compressed(bench: Bench) -> None:
    job = _job(bench, 10, 5)
    hooks = {f"powersgd-{rank}": partial(peers.ddp, job, power_sgd=rank) for rank in bench.size(RANKS, (4,))}
    bench.measure(
        {"parallel": partial(train, job, COMPRESSED), **hooks, "one-process": partial(peers.one_process, job)}
    )


def local(bench: Bench) -> None:
    job = _job(bench, 2 * LOCAL_STEPS, LOCAL_STEPS)
    script = Script({"mode": "local", "compress": "auto", "local_steps": bench.size(LOCAL_STEPS, 20)}, join=True)
    bench.measure({"join": partial(train, job, script), "post-local": partial(peers.ddp, job, post_local=True)})


def finetune(bench: Bench) -> None:
    # `auto` has chosen for good after 16 updates.
    job = Job(pretrained.finetune(), *bench.size((30, 18), (4, 3)), mbit=1000)
    bench.measure({"parallel": partial(train, job, COMPRESSED), "powersgd-4": partial(peers.ddp, job, power_sgd=4)})
