"""What paramserver is compared with: the plain loop, DDP over gloo with its hooks, and a bare Hogwild loop.

These adapt to nothing, so all but the end of their warm-up runs unpaced and on an unlimited link, to save time.
"""

import os
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

from benchmarks import paced
from benchmarks.cluster import memory_of
from benchmarks.job import LOCAL_STEPS, UNLIMITED, Job
from benchmarks.launch import FORK, Launch, launch, rate
from benchmarks.results import Figures
from benchmarks.timing import Mark, Recorder, summarise, windows_ms
from testbed.lan import INTERFACE

REAL_WARMUP = 2


def one_process(job: Job, threads: int = 1) -> Figures:
    def train() -> dict[str, Any]:
        torch.set_num_threads(threads)
        baseline = memory_of()["now"]
        model, optimizer = job.build()
        recorder = Recorder(job, model, started)
        for step in job.loop(model, optimizer, job.batches()):
            recorder.mark(step)
            if step == job.warmup:
                os.environ[paced.SLOWNESS] = "1"
        return recorder.finish(threads=threads, bytes=memory_of()["peak"] - baseline)

    job = replace(job, mbit=None)
    with launch() as started:
        return summarise(job, started.result(started.start("plain", 0, train, {paced.SLOWNESS: "0"})))


def ddp(job: Job, *, power_sgd: int | None = None, post_local: bool = False) -> Figures:
    """`power_sgd` is that hook's rank."""
    # A curve of accuracy against time needs every step at its true pace.
    real_from = 0 if job.snapshot_every else max(0, job.warmup - REAL_WARMUP)
    with launch(job.machines, UNLIMITED if job.mbit and real_from else job.mbit, job.burst) as started:
        train = partial(_ddp_rank, job, power_sgd, post_local, started, real_from)
        ranks = [started.start(f"rank-{rank}", rank, partial(train, rank)) for rank in range(job.machines)]
        return summarise(job, started.result(ranks[0]))


def _ddp_rank(
    job: Job, power_sgd: int | None, post_local: bool, started: Launch, real_from: int, rank: int
) -> dict[str, Any] | None:
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE if started.lan else "lo"
    os.environ.update({paced.SLOWNESS: "0"} if real_from else job.slowness(rank))
    model, optimizer = job.build()
    recorder = Recorder(job, model, started) if rank == 0 else None
    dist.init_process_group("gloo", f"file://{started.folder}/rendezvous", rank=rank, world_size=job.machines)
    period = LOCAL_STEPS if post_local else 1
    averager = PeriodicModelAverager(period, warmup_steps=period - 1) if post_local else None
    if averager:
        optimizer.register_step_post_hook(lambda *_: averager.average_parameters(model.parameters()))
    for step in job.loop(_wrap(job, model, power_sgd, post_local), optimizer, job.even_shares(rank)):
        if recorder and step % period == 0:
            recorder.mark(step)
        if step == real_from:
            os.environ.update(job.slowness(rank))
            if recorder and started.lan and job.mbit:
                started.lan.rate(rate(job.mbit))
    dist.barrier()
    dist.destroy_process_group()
    return recorder.finish() if recorder else None


def with_power_sgd(model: nn.Module, rank: int, **options: Any) -> DistributedDataParallel:
    # One bucket: the hook starts all-reduces from callbacks, and gloo needs them in one order on every rank.
    megabytes = sum(each.nbytes for each in model.parameters()) // 2**20 + 1
    wrapped = DistributedDataParallel(model, bucket_cap_mb=megabytes, **options)
    wrapped.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )
    return wrapped


def _wrap(job: Job, model: nn.Module, power_sgd: int | None, post_local: bool) -> DistributedDataParallel:
    if power_sgd:
        return with_power_sgd(model, power_sgd)
    wrapped = DistributedDataParallel(model, bucket_cap_mb=job.workload.bucket_cap_mb)
    if post_local:
        local = post_localSGD_hook.PostLocalSGDState(None, None, 0, post_local_gradient_allreduce=False)
        wrapped.register_comm_hook(local, post_localSGD_hook.post_localSGD_hook)
    return wrapped


def bare_hogwild(job: Job) -> Figures:
    """PyTorch's own recipe: shared weights, and in each process an optimizer and a part of the batches."""

    def train(rank: int) -> None:
        optimizer = job.workload.optimizer(model.parameters())
        turns = range(rank, job.steps, job.machines)
        schedule = replace(job, steps=len(turns)).schedule(optimizer)
        for turn, batch in zip(turns, job.loader(job.batches()[rank :: job.machines]), strict=True):
            job.backward(model, batch)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            stamps[turn], started.progress.steps = time.monotonic(), turn

    model = job.build()[0].share_memory()
    stamps = FORK.RawArray("d", job.steps)
    with launch() as started:
        for process in [started.start(f"rank-{r}", 0, partial(train, r)) for r in range(job.machines)]:
            started.result(process)
        score = started.result(started.start("evaluation", 0, partial(job.workload.evaluate, model)))
    # Timing stops when the first process runs out of batches, since the rest no longer run at the full rate.
    all_busy_until = min(stamps[-job.machines :])
    marks = [Mark(steps, stamp) for steps, stamp in enumerate(sorted(stamps), 1) if stamp <= all_busy_until]
    return {"ms": windows_ms(marks[job.warmup - 1 :]), "steps": job.steps, "score": score}
