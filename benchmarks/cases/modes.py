"""What the modes and `lowrank` cost in accuracy, and what a large sparse table costs in time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks import peers
from benchmarks.bench import Bench
from benchmarks.cluster import Script, train
from benchmarks.job import LOCAL_STEPS, UNLIMITED, Job
from benchmarks.results import Figures
from benchmarks.workloads import CONV, REFERENCE, REFERENCE_STEPS, TRANSFORMER, Workload, mlp, sgd

ROWS_TOUCHED, EMBEDDING_WIDTH = 1000, 16


def _script(bench: Bench, mode: str, **settings: str) -> Script:
    local = {"local_steps": bench.size(LOCAL_STEPS, 4)} if mode == "local" else {}
    return Script({"mode": mode, **local, **settings}, join=True)


def four_modes(bench: Bench) -> None:
    job = Job(REFERENCE, *bench.size((REFERENCE_STEPS, LOCAL_STEPS), (16, 4)))
    ours = {mode: partial(train, job, _script(bench, mode)) for mode in ("sync", "async", "local", "hogwild")}
    bench.measure(
        ours | {"bare-hogwild": partial(peers.bare_hogwild, job), "one-process": partial(peers.one_process, job)}
    )


def asynchronous(bench: Bench) -> None:
    for name, optimizer in (("adam", REFERENCE.optimizer), ("sgd", sgd(0.05))):
        job = Job(replace(mlp(256), optimizer=optimizer, batch_size=128), *bench.size((1400, 50), (12, 4)))
        ours = {
            f"{name}-{workers}": partial(train, replace(job, machines=workers), _script(bench, "async"))
            for workers in bench.size((2, 8, 16), (2,))
        }
        bench.measure(ours | {f"{name}-one-process": partial(peers.one_process, job)})


def lowrank(name: str, bench: Bench) -> None:
    workload = {"conv": CONV, "transformer": TRANSFORMER}[name]
    jobs = [Job(workload, bench.size(500, 12), 1, mbit=UNLIMITED, seed=seed) for seed in range(bench.size(3, 1))]

    def seeds(mode: str | None) -> Figures:
        run = partial(train, script=_script(bench, mode, compress="lowrank")) if mode else peers.one_process
        return {"scores": [run(job)["score"] for job in jobs]}

    bench.measure({mode or "one-process": partial(seeds, mode) for mode in ("sync", "local", None)})


def _table(rows: int) -> Workload:
    """Synthetic, so that a batch touches a known number of rows: each row learns to be zero."""

    def loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        vectors = model(batch[0])
        return F.mse_loss(vectors, torch.zeros_like(vectors))

    return Workload(
        model=lambda: nn.Embedding(rows, EMBEDDING_WIDTH, sparse=True),
        train_set=cache(lambda: TensorDataset(torch.arange(rows))),
        loss=loss,
        evaluate=lambda model: float(next(model.parameters()).detach().square().mean()),
        optimizer=lambda parameters: torch.optim.SparseAdam(parameters, lr=0.1),
        batch_size=ROWS_TOUCHED,
    )


def embedding(bench: Bench) -> None:
    jobs = {str(rows): Job(_table(rows), *bench.size((220, 40), (12, 6)), mbit=1000) for rows in (100_000, 1_000_000)}
    bench.measure(
        {rows: partial(train, job, Script(join=True, own_host=True)) for rows, job in jobs.items()}, launches=3
    )
