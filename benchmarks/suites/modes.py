"""Async, Hogwild and sparse gradients, and the four modes side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks import peers
from benchmarks.cluster import Script, staleness, train
from benchmarks.job import LOCAL_STEPS, REFERENCE, Job, mlp, sgd
from benchmarks.lan import link_name
from benchmarks.report import Bench, Case, Row, Table
from benchmarks.timing import Outcome, byte_count, interleaved, scores
from benchmarks.workloads import Workload

OPTIMIZERS = {"Adam": REFERENCE.optimizer, "SGD with momentum": sgd}
ROWS_TOUCHED, EMBEDDING_WIDTH = 1000, 16


def asynchronous(workers: int, bench: Bench) -> Iterator[Row]:
    for name, optimizer in OPTIMIZERS.items():
        workload = replace(mlp(256), optimizer=optimizer, batch_size=128)
        job = Job(workload, *bench.size((1400, 50), (12, 4)), workers)
        plain = bench.once(f"one process, {name}", partial(peers.one_process, job))
        ours = bench.once(f"async, {workers} workers, {name}", partial(train, job, Script({"mode": "async"})))
        yield Row(
            f"`async`, {workers} workers, {name}",
            f"{ours.time}; staleness {staleness(ours)}",
            f"one process: {plain.time}",
            f"{plain.score - ours.score:.2f} points lost",
            "at most 1",
            plain.score - ours.score <= 1,
            scores(ours, plain),
        )


def _reference_job(bench: Bench) -> Job:
    return Job(REFERENCE, *bench.size((REFERENCE.steps, LOCAL_STEPS), (16, 4)))


def _one_process(bench: Bench) -> Outcome:
    return bench.once("one process", partial(peers.one_process, _reference_job(bench)))


def _hogwilds(bench: Bench) -> list[Outcome]:
    job = _reference_job(bench)
    contenders = partial(train, job, Script({"mode": "hogwild"})), partial(peers.bare_hogwild, job)
    return bench.once("hogwild, ours and bare", lambda: interleaved(bench.size(3, 1), *contenders))


def _samples_a_second(outcome: Outcome) -> str:
    return f"{1000 * REFERENCE.batch_size / outcome.ms:,.0f}"


def hogwild(bench: Bench) -> Iterator[Row]:
    ours, bare = _hogwilds(bench)
    yield Row(
        "`hogwild`, 2 workers: speed",
        f"{_samples_a_second(ours)} samples/s, {ours.time}",
        f"a bare loop: {_samples_a_second(bare)} samples/s, {bare.time}",
        f"{bare.ms / ours.ms:.3f} of its rate",
        "at least 0.95",
        bare.ms / ours.ms >= 0.95,
        scores(ours, bare),
    )
    plain = _one_process(bench)
    yield Row(
        "`hogwild`, 2 workers: accuracy",
        "",
        "one process",
        f"{plain.score - ours.score:.2f} points lost",
        "at most 1",
        plain.score - ours.score <= 1,
        scores(ours, plain),
    )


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
        steps=220,
        metric="loss",
    )


def embedding(mbit: int | None, bench: Bench) -> Iterator[Row]:
    rows = bench.size(1_000_000, 200_000)
    jobs = [Job(table, *bench.size((table.steps, 40), (12, 6)), mbit=mbit) for table in map(_table, (rows, rows // 10))]
    name = f"an embedding of {rows:,} rows, {link_name(mbit)}"
    large, small = bench.once(name, lambda: interleaved(bench.size(3, 1), *(partial(train, job) for job in jobs)))
    plain = bench.once("embedding, one process", partial(peers.one_process, jobs[0]))
    yield Row(
        f"{name}: a step",
        large.time,
        f"a tenth the size: {small.time}",
        f"{large.ms / small.ms:.2f} times",
        "at most 1.5",
        large.ms / small.ms <= 1.5,
        f"loss {large.score:.5f} / one process {plain.score:.5f}",
    )
    if mbit is not None:
        ratio = max(large.bytes_up / small.bytes_up, large.bytes_down / small.bytes_down)
        yield Row(
            f"{name}: a worker's bytes a step",
            f"{byte_count(large.bytes_up)} up, {byte_count(large.bytes_down)} down",
            f"a tenth the size: {byte_count(small.bytes_up)} up, {byte_count(small.bytes_down)} down",
            f"{ratio:.2f} times",
            "at most 1.5",
            ratio <= 1.5,
        )


def four_modes(bench: Bench) -> Iterator[Table]:
    job, plain = _reference_job(bench), _one_process(bench)
    settings = {"sync": {}, "async": {}, "local": {"local_steps": bench.size(LOCAL_STEPS, 4)}}
    runs = {
        mode: bench.once(mode, partial(train, job, Script({"mode": mode, **more}))) for mode, more in settings.items()
    }
    stale = {mode: staleness(outcome) for mode, outcome in runs.items()}
    runs |= {"hogwild": _hogwilds(bench)[0], "one process": plain}
    rows = [
        [name, run.time, _samples_a_second(run), f"{plain.ms / run.ms:.2f}", stale.get(name, ""), f"{run.score:.2f}"]
        for name, run in runs.items()
    ]
    headings = ["Mode", "A batch", "Samples/s", "Times one process", "Staleness, in updates", "Accuracy"]
    yield Table("The four modes: the reference workload, 2 workers, one machine", headings, rows)


CASES: dict[str, Case] = {
    **{f"async-{workers}": partial(asynchronous, workers) for workers in (2, 8, 16)},
    "hogwild": hogwild,
    "embedding": partial(embedding, 1000),
    "embedding-one-machine": partial(embedding, None),
    "four-modes": four_modes,
}
