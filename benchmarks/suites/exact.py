"""Exact training: time a step beside DDP and the plain loop, and the server's memory."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

import paramserver
from benchmarks import peers
from benchmarks.cluster import Script, cluster, train
from benchmarks.job import REFERENCE, Job, mlp, weight_bytes
from benchmarks.lan import PAYLOAD_FRACTION, UNLIMITED, link_name
from benchmarks.launch import in_own_process
from benchmarks.report import Bench, Case, Failed, Row, memory_row
from benchmarks.timing import WINDOWS, Mark, interleaved, scores, windows_ms
from benchmarks.workloads import Workload

SHARE = REFERENCE.batch_size // 2
TENFOLD = mlp(3940)


def one_machine(bench: Bench) -> Iterator[Row]:
    job = Job(REFERENCE, *bench.size((200, 20), (8, 4)))
    ours, ddp = bench.once(
        "one machine", lambda: interleaved(bench.size(3, 1), partial(train, job), partial(peers.ddp, job))
    )
    ratio = ours.ms / ddp.ms
    yield Row(
        "one machine, 2 workers",
        ours.time,
        f"DDP: {ddp.time}",
        f"{ratio:.2f} of its time",
        "at most 0.8",
        ratio <= 0.8,
        scores(ours, ddp),
    )


def _gradient_ms(steps: int) -> float:
    job = Job(REFERENCE, steps, 0)
    model, optimizer = job.build()
    batch = next(iter(job.loader(job.even_shares(0))))
    marks = []
    for step in range(steps):
        job.backward(model, batch)
        optimizer.zero_grad()
        marks.append(Mark(step, time.monotonic()))
    return median(windows_ms(marks))


def link(mbit: int, workers: int, steps: int, warmup: int, bench: Bench) -> Iterator[Row]:
    workload = replace(REFERENCE, batch_size=SHARE * workers)
    job = Job(workload, *bench.size((steps, warmup), (4, 3)), workers, mbit)
    name = f"{link_name(mbit)}, {workers} workers"
    ours = bench.once(name, partial(train, job))
    ddp = bench.once(f"{name}, DDP", partial(peers.ddp, job, fast_warmup=True))
    gradient_ms = bench.once("gradient", lambda: in_own_process(partial(_gradient_ms, bench.size(61, 4))))
    formula_ms = (workers + 1) * weight_bytes(workload) * 8 / (mbit * 1e3 * PAYLOAD_FRACTION) + gradient_ms
    has_target = (mbit, workers) == (1000, 2)
    yield Row(
        name,
        ours.time,
        f"(N+1) x S / rate + a gradient: {formula_ms:.0f} ms",
        f"{ours.ms / formula_ms:.2f} of its time",
        "at most 1.15" if has_target else "",
        ours.ms <= 1.15 * formula_ms if has_target else None,
    )
    yield Row(name, ours.time, f"DDP: {ddp.time}", f"{ours.ms / ddp.ms:.2f} of its time", accuracy=scores(ours, ddp))


def _alternate(job: Job) -> dict[str, list[float]]:
    """Two models in one process, a step of each in turn, so that noise reaches both alike."""
    ours_model, ours_optimizer = job.build()
    plain_model, plain_optimizer = job.build()

    def ours() -> Iterator[None]:
        with paramserver.join(ours_model, ours_optimizer, step_scheduler=job.schedule(ours_optimizer)) as run:
            for _ in run.epochs(1):
                for batch in run.batches(job.loader(job.batches())):
                    run.step(job.backward(ours_model, batch))
                    yield

    def plain() -> Iterator[None]:
        schedule = job.schedule(plain_optimizer)
        for batch in job.loader(job.batches()):
            job.backward(plain_model, batch)
            plain_optimizer.step()
            plain_optimizer.zero_grad()
            schedule.step()
            yield

    loops = {"ours": ours(), "plain": plain()}
    marks = {name: [Mark(0, 0.0)] for name in loops}
    for step in range(1, job.steps + 1):
        for name in sorted(loops, reverse=step % 2 == 0):
            started = time.monotonic()
            next(loops[name])
            marks[name].append(Mark(step, marks[name][-1].seconds + time.monotonic() - started))
    for loop in loops.values():
        next(loop, None)
    times = {name: windows_ms(marks[name][job.warmup :]) for name in loops}
    return {**times, "scores": [job.workload.evaluate(model) for model in (ours_model, plain_model)]}


def alone(bench: Bench) -> Iterator[Row]:
    job = Job(REFERENCE, *bench.size((10 + 80 * WINDOWS, 10), (5, 2)))
    seen = bench.once("alone", lambda: in_own_process(partial(_alternate, job)))
    windows = sorted((ours / plain, ours, plain) for ours, plain in zip(seen["ours"], seen["plain"], strict=True))
    ratio, ours, plain = windows[len(windows) // 2]
    yield Row(
        "alone",
        f"{ours:.2f} ms",
        f"the plain loop: {plain:.2f} ms",
        f"{ratio:.3f} of its time",
        "at most 1.03",
        ratio <= 1.03,
        "{:.2f} / {:.2f} after {} steps".format(*seen["scores"], job.steps),
    )


def _peak_bytes(bench: Bench, workload: Workload, workers: int) -> float:
    """The server's peak over sockets. The first epoch's checkpoint is written while the second trains."""

    def measure() -> float:
        steps = bench.size(6 if workload is TENFOLD else 30, 2)
        with cluster(Job(workload, steps, 1, workers, UNLIMITED), Script(epochs=2)) as running:
            running.start_workers()
            peak: float = running.outcome().details["peak_bytes"]
            if not running.has_checkpoint():
                raise Failed("The server wrote no checkpoint, so its peak memory would leave that out.")
            return peak

    return bench.once(f"peak bytes, {weight_bytes(workload)} of weights, {workers} workers", measure)


def tenfold(bench: Bench) -> Iterator[Row]:
    growth = weight_bytes(TENFOLD) / weight_bytes(REFERENCE)
    size = bench.size((24, 6), (3, 2))
    large = bench.once("tenfold", partial(train, Job(TENFOLD, *size)))
    small = bench.once("tenfold's reference", partial(train, Job(REFERENCE, *bench.size((120, 20), size))))
    target = f"at most {growth:.2f}"
    yield Row(
        "ten times the model: a step on one machine",
        large.time,
        f"the reference model: {small.time}",
        f"{large.ms / small.ms:.2f} times",
        target,
        large.ms / small.ms <= growth,
        f"{scores(large)} / {scores(small)}",
    )
    large_peak, small_peak = _peak_bytes(bench, TENFOLD, 2), _peak_bytes(bench, REFERENCE, 2)
    yield Row(
        "ten times the model: the server's memory",
        f"{large_peak / 1e6:.0f} MB",
        f"the reference model: {small_peak / 1e6:.0f} MB",
        f"{large_peak / small_peak:.2f} times",
        target,
        large_peak / small_peak <= growth,
    )


def memory(bench: Bench) -> Iterator[Row]:
    for workload in bench.size([REFERENCE, TENFOLD], [REFERENCE]):
        size = weight_bytes(workload)
        for workers in (2, 8):
            case = f"server memory, {size / 1e6:.1f} MB model, {workers} workers"
            yield memory_row(case, _peak_bytes(bench, workload, workers), size)


CASES: dict[str, Case] = {
    "one-machine": one_machine,
    "1gbit": partial(link, 1000, 2, 42, 6),
    "1gbit-4-workers": partial(link, 1000, 4, 24, 6),
    "100mbit": partial(link, 100, 2, 9, 3),
    "alone": alone,
    "tenfold": tenfold,
    "memory": memory,
}
