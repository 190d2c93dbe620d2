"""Slow links: compression and local steps beside DDP, its hooks and post-local SGD."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks import peers
from benchmarks.cluster import Script, codec, train
from benchmarks.job import LOCAL_STEPS, REFERENCE, Job
from benchmarks.lan import UNLIMITED, link_name
from benchmarks.peers import DDP, FP16, HOOKS, POST_LOCAL, POWER_SGD
from benchmarks.plot import Line, plot_accuracy
from benchmarks.report import Bench, Case, Row, Table
from benchmarks.timing import WINDOWS, Outcome, Point, byte_count, interleaved

ALONE = "one process"
AUTO, LOCAL = "`--compress auto`", "`--mode local --compress auto`"
MODES = {AUTO: "sync", LOCAL: "local"}
CONTENDERS = [AUTO, LOCAL, DDP, *HOOKS, POST_LOCAL, ALONE]
FIXED_ACCURACY = 87.0
PLOT = Path(__file__).parents[2] / "docs" / "accuracy-vs-time.png"

# These train to the end on the link itself: (contender, Mbit, workers). The rest are timed over a few steps.
FULL_RUNS = {
    *((name, 100, 2) for name in [AUTO, LOCAL, *POWER_SGD, POST_LOCAL]),
    (AUTO, 1000, 2),
    *((name, 100, 4) for name in [AUTO, LOCAL, POST_LOCAL]),
}


@dataclass(frozen=True)
class Entry:
    """A contender on a link. Where `trained` is another run than `timed`, its curve is put on this link's clock."""

    timed: Outcome
    trained: Outcome

    @property
    def projected(self) -> bool:
        return self.trained is not self.timed

    @property
    def accuracy(self) -> str:
        return f"{self.trained.score:.2f}" + ("\\*" if self.projected else "")

    @property
    def curve(self) -> list[Point]:
        if not self.projected:
            return self.trained.curve
        return [point._replace(seconds=point.steps * self.timed.ms / 1000) for point in self.trained.curve]


def seconds_to(accuracy: float, curve: list[Point]) -> float | None:
    """When the curve first reaches the accuracy, along a straight line between its points."""
    if curve[0].score >= accuracy:
        return curve[0].seconds
    for before, after in pairwise(curve):
        if after.score >= accuracy:
            fraction = (accuracy - before.score) / (after.score - before.score)
            return before.seconds + fraction * (after.seconds - before.seconds)
    return None


def _script(bench: Bench, name: str, compress: str) -> Script:
    local = {"local_steps": bench.size(LOCAL_STEPS, 4)} if name == LOCAL else {}
    return Script({"mode": MODES[name], "compress": compress, **local})


def _full_job(bench: Bench, name: str, mbit: int | None, workers: int) -> Job:
    quick = (2 * LOCAL_STEPS, LOCAL_STEPS, None) if name == POST_LOCAL else (16, 4, 8)
    steps, warmup, snapshot_every = bench.size((REFERENCE.steps, 2 * LOCAL_STEPS, LOCAL_STEPS), quick)
    return Job(REFERENCE, steps, warmup, workers, mbit, snapshot_every=snapshot_every)


def _short_job(bench: Bench, name: str, mbit: int, workers: int) -> Job:
    # Our warm-ups cover auto's first update, whose pushes are exact.
    if name == LOCAL and not bench.quick:
        return Job(REFERENCE, (2 + WINDOWS) * LOCAL_STEPS, LOCAL_STEPS + 1, workers, mbit)
    if name == POST_LOCAL:
        warmup, window = LOCAL_STEPS, LOCAL_STEPS
    elif name in MODES:
        warmup, window = bench.size((20, 15), (8, 8))
    else:
        warmup, window = 4, bench.size(10, 2) if name in POWER_SGD or mbit >= 1000 else 1
    return Job(REFERENCE, warmup + bench.size(WINDOWS, 1) * window, warmup, workers, mbit)


def _launcher(bench: Bench, name: str, job: Job, *, fast_warmup: bool) -> Callable[[], Outcome]:
    if name in MODES:
        return partial(train, job, _script(bench, name, "auto"))
    if name == ALONE:
        return partial(peers.one_process, job)
    return partial(peers.ddp, job, name, fast_warmup=fast_warmup)


def _timed(bench: Bench, name: str, mbit: int, workers: int) -> Outcome:
    full = (name, mbit, workers) in FULL_RUNS
    job = (_full_job if full else _short_job)(bench, name, mbit, workers)
    label = f"{name}, {link_name(mbit)}, {workers} workers"
    return bench.once(label, _launcher(bench, name, job, fast_warmup=not full))


def _trained(bench: Bench, name: str, workers: int, timed: Outcome) -> Outcome:
    """A full run that makes the same updates as `timed` would have, on a faster link."""
    if name in MODES:
        for mbit in (100, 1000):
            if (name, mbit, workers) in FULL_RUNS and codec(run := _timed(bench, name, mbit, workers)) == codec(timed):
                return run
        script = _script(bench, name, codec(timed))
        job = _full_job(bench, name, UNLIMITED, workers)
        return bench.once(f"{name}, {codec(timed)}, {workers} workers", partial(train, job, script))
    # All-reduce and its hooks are linear, so their update does not depend on how the global batch is split.
    workers = workers if name == POST_LOCAL else 2
    if (name, 100, workers) in FULL_RUNS:
        return _timed(bench, name, 100, workers)
    job = _full_job(bench, name, UNLIMITED, workers)
    return bench.once(f"{name}, {workers} workers", partial(peers.ddp, job, name))


def _entry(bench: Bench, name: str, mbit: int, workers: int = 2) -> Entry:
    if name == ALONE:
        return _exact(bench)
    timed = _timed(bench, name, mbit, workers)
    return Entry(timed, timed if (name, mbit, workers) in FULL_RUNS else _trained(bench, name, workers, timed))


def _exact(bench: Bench) -> Entry:
    run = bench.once(ALONE, partial(peers.one_process, _full_job(bench, ALONE, None, 1)))
    return Entry(run, run)


def _sprint(bench: Bench, name: str, mbit: int) -> Callable[[], Outcome]:
    if name in (LOCAL, POST_LOCAL) or bench.quick:
        job = _short_job(bench, name, mbit, 2)
    else:
        job = Job(REFERENCE, *((10, 4) if name in (DDP, FP16) and mbit < 1000 else (100, 20)), 2, mbit)
    return _launcher(bench, name, job, fast_warmup=True)


def _race(bench: Bench, mbit: int, *names: str) -> dict[str, Outcome]:
    """Short runs in turn. Full runs lie minutes apart, and the machine's speed drifts by more than some leads."""
    sprints = [_sprint(bench, name, mbit) for name in names]
    label = f"in turn on {link_name(mbit)}: {'; '.join(names)}"
    return dict(zip(names, bench.once(label, lambda: interleaved(bench.size(3, 1), *sprints)), strict=True))


def _speed(bench: Bench, mbit: int, race: dict[str, Outcome], peer_name: str, at_least: float | None = None) -> Row:
    """The first of the race beside a peer, with the accuracy of their full runs."""
    name = next(iter(race))
    ours, peer = _entry(bench, name, mbit), _entry(bench, peer_name, mbit)
    speedup = race[peer_name].ms / race[name].ms
    return Row(
        f"{link_name(mbit)}, {name}",
        race[name].time,
        f"{peer_name}: {race[peer_name].time}",
        f"{speedup:.2f} times as fast",
        f"at least {at_least}" if at_least else "",
        speedup >= at_least if at_least else None,
        f"{ours.accuracy} / {peer.accuracy}",
    )


def _points_lost(case: str, ours: Entry, exact: Entry, at_most: float) -> Row:
    lost = exact.trained.score - ours.trained.score
    accuracy = f"{ours.accuracy} / {exact.accuracy}"
    used = f"`{codec(ours.timed)}`"
    return Row(case, used, "exact", f"{lost:.2f} points lost", f"at most {at_most}", lost <= at_most, accuracy)


def compressed(mbit: int, at_least: float, bench: Bench) -> Iterator[Row]:
    case, ours = f"{link_name(mbit)}, {AUTO}", _entry(bench, AUTO, mbit)
    yield _points_lost(case, ours, _exact(bench), 0.5)
    yield _speed(bench, mbit, _race(bench, mbit, AUTO, DDP), DDP, at_least)


def best_hook(bench: Bench) -> Iterator[Row]:
    hooks = {name: _entry(bench, name, 100) for name in HOOKS}
    accurate = [name for name, hook in hooks.items() if _exact(bench).trained.score - hook.trained.score <= 0.5]
    # If every hook loses more than that, the fastest of them is still worth seeing.
    race = _race(bench, 100, AUTO, *(accurate or hooks))
    best = min(accurate or hooks, key=lambda name: race[name].ms)
    row = _speed(bench, 100, race, best, 1 if accurate else None)
    label = "the fastest hook within 0.5 points," if accurate else "no hook is within 0.5 points;"
    yield replace(row, peer=f"{label} {row.peer}")


def local(bench: Bench) -> Iterator[Row]:
    case, ours = f"100 Mbit, {LOCAL}", _entry(bench, LOCAL, 100)
    yield _points_lost(case, ours, _exact(bench), 0.7)
    race = _race(bench, 100, LOCAL, ALONE, POST_LOCAL, DDP)
    for peer_name, at_least in ((DDP, 15), (ALONE, 1.3), (POST_LOCAL, None)):
        yield _speed(bench, 100, race, peer_name, at_least)
    # The most that computing during an exchange could gain.
    if parts := ours.timed.details["status"]["step_seconds"]:
        yield Row(case, f"an exchange is {(parts['server'] + parts['network']) / sum(parts.values()):.0%} of a round")


def everyone(mbit: int, workers: int, bench: Bench) -> Iterator[Table]:
    entries = {name: _entry(bench, name, mbit, workers) for name in CONTENDERS}
    rows = []
    for name, entry in entries.items():
        timed, reached = entry.timed, seconds_to(FIXED_ACCURACY, entry.curve)
        rows.append(
            [
                f"{name} (`{codec(timed)}`)" if name in MODES else name,
                timed.time,
                f"{entries[DDP].timed.ms / timed.ms:.1f}",
                *(byte_count(count) if count else "" for count in (timed.bytes_up, timed.bytes_down)),
                entry.accuracy,
                "never" if reached is None else f"{reached:.0f} s" + ("\\*" if entry.projected else ""),
            ]
        )
    headings = ["Contender", "A batch", "Times DDP", "Up", "Down", "Accuracy", f"Time to {FIXED_ACCURACY:.0f}%"]
    notes = (
        "Up and down are one worker's bytes a batch. \\* Timed over a few steps. The accuracy is that of a full run on "
        "another link, and the time to a fixed accuracy is that run's steps at this link's time a step."
    )
    yield Table(f"{link_name(mbit)}, {workers} workers", headings, rows, notes)


def plot(bench: Bench) -> Iterator[Row]:
    drawn = [AUTO, LOCAL, DDP, FP16, "DDP, PowerSGD rank 4", POST_LOCAL, ALONE]
    entries = {name: _entry(bench, name, 100) for name in drawn}
    lines = [
        Line(f"paramserver {name.strip('`')}" if name in MODES else name, entry.curve, name in MODES, entry.projected)
        for name, entry in entries.items()
    ]
    path = bench.folder / PLOT.name if bench.quick else PLOT
    plot_accuracy(lines, "Fashion-MNIST, a 1.9 M-parameter MLP, 2 workers on 100 Mbit", path)
    yield Row("accuracy against time", f"drawn to {path.parent.name}/{path.name}")


CASES: dict[str, Case] = {
    "auto-100mbit": partial(compressed, 100, 6),
    "local-100mbit": local,
    "auto-1gbit": partial(compressed, 1000, 1.5),
    "best-hook": best_hook,
    "plot": plot,
    "all-100mbit": partial(everyone, 100, 2),
    "all-1gbit": partial(everyone, 1000, 2),
    "all-20mbit": partial(everyone, 20, 2),
    "all-4-workers": partial(everyone, 100, 4),
}
