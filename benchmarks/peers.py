"""What paramserver is compared with: the plain loop, DDP over gloo with its hooks, and a bare Hogwild loop."""

import os
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

from benchmarks.job import LOCAL_STEPS, Job, weight_bytes
from benchmarks.lan import INTERFACE, UNLIMITED
from benchmarks.launch import FORK, Launch, launch
from benchmarks.timing import Mark, Outcome, Point, Recorder, summarise, windows_ms

DDP, FP16, POST_LOCAL = "DDP", "DDP, fp16 hook", "post-local SGD"
POWER_SGD = {f"DDP, PowerSGD rank {rank}": rank for rank in (4, 8, 16)}
HOOKS = [FP16, *POWER_SGD]


def one_process(job: Job) -> Outcome:
    def train() -> dict[str, Any]:
        model, optimizer = job.build()
        loader = job.loader(job.batches())
        recorder = Recorder(job, model, started)
        schedule = job.schedule(optimizer, recorder.mark)
        for batch in loader:
            job.backward(model, batch)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return recorder.finish()

    with launch() as started:
        return summarise(job, started.result(started.start("plain", 0, train)))


def ddp(job: Job, variant: str = DDP, *, fast_warmup: bool = False) -> Outcome:
    """With `fast_warmup`, the link is limited only from the last step of the warm-up on. DDP adapts to nothing."""
    with launch(job.workers, UNLIMITED if fast_warmup else job.mbit) as started:
        train = partial(_ddp_rank, job, variant, started, fast_warmup)
        ranks = [started.start(f"rank-{rank}", rank, partial(train, rank)) for rank in range(job.workers)]
        return summarise(job, started.result(ranks[0]))


def _ddp_rank(job: Job, variant: str, started: Launch, fast_warmup: bool, rank: int) -> dict[str, Any] | None:
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE if started.lan else "lo"
    model, optimizer = job.build()
    schedule = job.schedule(optimizer)
    loader = job.loader(job.even_shares(rank))
    recorder = Recorder(job, model, started) if rank == 0 else None
    dist.init_process_group("gloo", f"file://{started.folder}/rendezvous", rank=rank, world_size=job.workers)
    wrapped = _wrap(job, model, variant)
    period = LOCAL_STEPS if variant == POST_LOCAL else 1
    averager = PeriodicModelAverager(period, warmup_steps=period - 1) if variant == POST_LOCAL else None
    for step, batch in enumerate(loader, 1):
        job.backward(wrapped, batch, rank)
        optimizer.step()
        if averager:
            averager.average_parameters(model.parameters())
        optimizer.zero_grad()
        schedule.step()
        if recorder and step % period == 0:
            recorder.mark(step)
        if recorder and fast_warmup and step == job.warmup - 1 and started.lan and job.mbit:
            started.lan.limit(job.mbit)
    dist.barrier()
    dist.destroy_process_group()
    return recorder.finish() if recorder else None


def _wrap(job: Job, model: nn.Module, variant: str) -> DistributedDataParallel:
    if variant in POWER_SGD:
        # One bucket: the hook starts all-reduces from callbacks, and gloo needs them in one order on every rank.
        wrapped = DistributedDataParallel(model, bucket_cap_mb=weight_bytes(job.workload) // 2**20 + 1)
        state = powerSGD_hook.PowerSGDState(None, POWER_SGD[variant], start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return wrapped
    wrapped = DistributedDataParallel(model)
    if variant == FP16:
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif variant == POST_LOCAL:
        local = post_localSGD_hook.PostLocalSGDState(None, None, 0, post_local_gradient_allreduce=False)
        wrapped.register_comm_hook(local, post_localSGD_hook.post_localSGD_hook)
    return wrapped


def bare_hogwild(job: Job) -> Outcome:
    """PyTorch's own recipe: shared weights, and in each process an optimizer and a part of the batches."""

    def train(rank: int) -> None:
        optimizer = job.workload.optimizer(model.parameters())
        turns = range(rank, job.steps, job.workers)
        schedule = replace(job, steps=len(turns)).schedule(optimizer)
        for turn, batch in zip(turns, job.loader(job.batches()[rank :: job.workers]), strict=True):
            job.backward(model, batch)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            stamps[turn], started.progress.steps = time.monotonic(), turn

    model = job.build()[0].share_memory()
    stamps = FORK.RawArray("d", job.steps)
    with launch() as started:
        started_at = time.monotonic()
        for process in [started.start(f"rank-{r}", 0, partial(train, r)) for r in range(job.workers)]:
            started.result(process)
        score = started.result(started.start("evaluation", 0, partial(job.workload.evaluate, model)))
    # Timing stops when the first process runs out of batches, since the rest no longer run at the full rate.
    all_busy_until = min(stamps[-job.workers :])
    marks = [Mark(steps, stamp) for steps, stamp in enumerate(sorted(stamps), 1) if stamp <= all_busy_until]
    return Outcome(windows_ms(marks[job.warmup - 1 :]), 0, 0, [Point(job.steps, max(stamps) - started_at, score)])
