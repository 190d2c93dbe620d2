"""What the server spends as machines are added: bytes, processor time and memory."""

import signal
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader

import paramserver
from benchmarks import models, peers
from benchmarks.bench import Bench, Failed
from benchmarks.cases.exact import paced_job
from benchmarks.cluster import Script, cluster, free_port, memory_of, train
from benchmarks.job import UNLIMITED, Job
from benchmarks.launch import launch
from benchmarks.results import Figures
from benchmarks.workloads import SHORT_REFERENCE, adam, short_loss
from paramserver.protocol.transport.transfers import CHUNK
from testbed import Unavailable

# The server with Adam and a checkpoint, and two workers that each hold weights, gradients and two buckets.
COPIES_IN_ALL = 17


def three_machines(bench: Bench) -> None:
    """The fewest with a chain, to set beside `paced-4` and `paced-8`."""
    bench.measure({"parallel": lambda: train(paced_job(bench, 3, 1.0)) | {"chunk_bytes": CHUNK}})


def push(bench: Bench) -> None:
    """Every worker pushes directly in every update, so two sizes of cluster give the cost of one push."""
    for codec in ("none", "lowrank"):
        script = Script({"compress": codec}, join=True, direct=True, own_host=True, even_split=True)
        for workers in (2, 8):
            workload = replace(SHORT_REFERENCE, batch_size=4 * workers)
            job = Job(workload, *bench.size((19, 4), (3, 1)), machines=workers, mbit=UNLIMITED)
            bench.measure({f"{codec}-{workers}": partial(train, job, script)})


def _with_size(job: Job, script: Script) -> Figures:
    figures = train(job, script)
    if not all(figures["shares"]):
        raise Failed("A worker had no share, so the figures would be those of fewer machines.")
    return figures | {"weight_bytes": job.workload.weight_bytes()}


def _peaks(job: Job) -> Figures:
    with cluster(job, Script({"shares": "even"})) as running:
        running.start_workers()
        figures = running.figures()
        if not all(figures["shares"]):
            raise Failed("The worker had no share, so its memory would tell nothing.")
        worker = running.launch.result(running.workers[1])
    return {
        "weight_bytes": job.workload.weight_bytes(),
        "plain_bytes": peers.one_process(job)["bytes"],
        "server_bytes": figures["server_bytes"],
        "worker_bytes": worker["bytes"],
    }


def memory(bench: Bench) -> None:
    """A model so large, and a batch so small, that a peak is a count of the model's copies."""

    def build(trained: bool) -> torch.nn.Module:
        model = models.deep(bench.size(2165, 256)).requires_grad_(trained)
        model[-1].requires_grad_()
        return model

    optimizer, evaluate = partial(torch.optim.SGD, lr=1e-3), partial(short_loss, samples=8)
    workload = replace(SHORT_REFERENCE, evaluate=evaluate, optimizer=optimizer, batch_size=8)
    jobs = {name: replace(workload, model=partial(build, name == "trained")) for name in ("trained", "frozen")}
    bench.measure({name: partial(_peaks, Job(each, bench.size(8, 3), 1, mbit=1000)) for name, each in jobs.items()})


def _many_samples(samples: int) -> Figures:
    address = f"127.0.0.1:{free_port()}"

    def script(**settings: object) -> None:
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_post_hook(lambda *_: run.version < 20 or signal.raise_signal(signal.SIGINT))
        with paramserver.join(model, optimizer, token="benchmark", **settings) as run:
            for indices in run.batches(DataLoader(range(samples), 256, shuffle=True)):
                (loss := model(indices[:, None] / samples).square().mean()).backward()
                run.step(loss)

    def serve() -> Figures:
        with suppress(KeyboardInterrupt):
            script(role="server", bind=address, page="off", run_dir="run")
        (order,) = Path("run").glob("order-*")
        sizes = {"order_bytes": order.stat().st_size, "checkpoint_bytes": Path("run/checkpoint.pt").stat().st_size}
        return {"samples": samples, "server_bytes": memory_of()["peak"], **sizes}

    with launch() as started:
        started.start("worker", 0, partial(script, role="worker", server=address))
        return started.result(started.start("server", 0, serve))


def many_samples(bench: Bench) -> None:
    """A shuffled epoch, which is stopped after a few updates so that it writes a checkpoint."""
    bench.measure({"join": partial(_many_samples, bench.size(100_000_000, 2_000_000))})


def gigabyte(bench: Bench) -> None:
    """Over sockets. The first epoch's checkpoint is written while the second trains."""
    model, evaluate = partial(models.deep, bench.size(4096, 256)), partial(short_loss, samples=32)
    workload = replace(SHORT_REFERENCE, model=model, evaluate=evaluate, optimizer=adam(1e-6), batch_size=16)
    if psutil.virtual_memory().available < (needed := COPIES_IN_ALL * workload.weight_bytes()):
        raise Unavailable(f"needs {needed / 1e9:.0f} GB of free memory")
    script = Script(join=True, own_host=True, epochs=2, even_split=True)
    bench.measure({"join": partial(_with_size, Job(workload, 4, 1, mbit=UNLIMITED), script)})
