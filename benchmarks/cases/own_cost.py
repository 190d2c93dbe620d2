"""What paramserver itself adds to a step. These costs are smaller than the difference between two runs."""

import inspect
import pkgutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import paramserver
from benchmarks.bench import Bench, Failed
from benchmarks.cases.following import costs
from benchmarks.cluster import Parallel, Script, cluster
from benchmarks.job import Job
from benchmarks.launch import in_own_process, launch
from benchmarks.results import Figures
from benchmarks.timing import Mark, windows_ms
from benchmarks.workloads import SHORT_REFERENCE
from paramserver.shares.batch import Batch

PARALLEL_CHECKS = (
    "paramserver.shares.check:check",
    "paramserver.parallel.first_answers:FirstAnswers.ask",
    "paramserver.shares.check_schedule:Checks.due",
    "paramserver.shares.held:Held.is_current",
    "paramserver.shares.held:Held.excerpts",
)
JOIN_CHECKS = (
    "paramserver.worker.loops.experiment.samples:Sampling.take",
    *(
        f"paramserver.worker.loops.watch.turn:TurnWatch.{method}"
        for method in ("enter_loop", "written", "begin_turn", "before_step", "after_step", "end_turn", "exit_loop")
    ),
)


def _parallel_loop(job: Job) -> Iterator[object]:
    model, optimizer = job.build()
    return job.loop(paramserver.parallel(model), optimizer, job.batches())


def _join_loop(job: Job) -> Iterator[object]:
    model, optimizer = job.build()
    with paramserver.join(model, optimizer, step_scheduler=job.schedule(optimizer)) as run:
        for _ in run.epochs(1):
            for batch in run.batches(job.loader(job.batches())):
                run.step(job.backward(model, batch))
                yield None


def _in_turn(
    job: Job, ours: Iterator[object], plain: Iterator[object], clock: Callable[[], float]
) -> list[list[float]]:
    """The seconds of each step of both loops, which take turns so that noise reaches them alike."""
    seconds: list[list[float]] = [[], []]
    for step in range(job.steps):
        for side in (step % 2, 1 - step % 2):
            began = clock()
            next((ours, plain)[side])
            seconds[side].append(clock() - began)
    next(ours, None)
    return [each[job.warmup :] for each in seconds]


def _windows(seconds: list[float]) -> list[float]:
    return windows_ms([Mark(step, sum(seconds[:step])) for step in range(len(seconds) + 1)])


def _beside_plain(job: Job, loop: Callable[[Job], Iterator[object]]) -> Figures:
    ours, plain = _in_turn(job, loop(job), job.loop(*job.build(), job.batches()), time.perf_counter)
    return {"ms": _windows(ours), "plain_ms": _windows(plain)}


def _on_a_server(job: Job, script: Script, measure: Callable[[], Figures]) -> Figures:
    class Measuring(Parallel):
        def loop(self) -> Figures:
            figures = measure()
            self.hold()
            return figures

    with launch() as started:
        running = Measuring(job, script, started)
        running.start_server()
        running.start_workers()
        figures = running.recorded()
    if sum(map(bool, running.inspected.get("shares", []))) != job.machines - 1:
        raise Failed("The worker had no share, so no call was spread.")
    return figures


def _short_job(bench: Bench) -> Job:
    return Job(SHORT_REFERENCE, *bench.size((160, 10), (5, 2)), machines=1)


def alone(bench: Bench) -> None:
    job, loops = _short_job(bench), {"parallel": _parallel_loop, "join": _join_loop}
    bench.measure({name: partial(in_own_process, partial(_beside_plain, job, loop)) for name, loop in loops.items()})


def no_worker(bench: Bench) -> None:
    job = _short_job(bench)
    bench.measure({"parallel": partial(_on_a_server, job, Script(), partial(_beside_plain, job, _parallel_loop))})


@contextmanager
def _time_in(names: tuple[str, ...]) -> Iterator[Figures]:
    """The part of the block that is spent in these methods, named `module:Class.method`, and in all that they call."""
    figures: Figures = {"seconds": 0.0}
    depth, called = 0, set()

    def timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            nonlocal depth
            called.add(name)
            began, depth = time.perf_counter(), depth + 1
            try:
                return method(*arguments, **keywords)
            finally:
                depth -= 1
                figures["seconds"] += 0 if depth else time.perf_counter() - began

        return wrapper

    for name in names:
        owner, _, attribute = name.replace(":", ".").rpartition(".")
        owner = pkgutil.resolve_name(owner)
        method = getattr(owner, attribute)
        if inspect.isgeneratorfunction(inspect.unwrap(method)):
            raise Failed(f"{name} is a generator, so timing its call would leave out its work.")
        setattr(owner, attribute, timed(name, method))
    yield figures
    if missed := set(names) - called or not names:
        raise Failed(f"Never called, so the list of checks is out of date: {missed}.")


def _following_ms(job: Job) -> float:
    model, _ = job.build()
    inputs, _ = next(iter(job.loader(job.batches())))
    return costs(model, Batch.readings([inputs], {}, 0, model)[0], len(inputs) // 2, min(job.steps, 200))[
        "following_ms"
    ]


def _checked(job: Job, script: Script) -> Figures:
    with cluster(job, script) as running:
        running.start_workers()
        figures = running.figures()
        probed = running.launch.result(running.workers[0]) if script.join else figures
    return {"ms": figures["ms"], "steps": job.steps, "checks_ms": 1000 * probed["seconds"] / job.steps}


def checks(bench: Bench) -> None:
    job = Job(SHORT_REFERENCE, *bench.size((1000, 32), (8, 4)))
    script = Script({"shares": "even"}, probe=partial(_time_in, PARALLEL_CHECKS))

    def measure() -> Figures:
        figures, following_ms = _checked(job, script), in_own_process(partial(_following_ms, job))
        return figures | {"checks_ms": figures["checks_ms"] + following_ms, "following_ms": following_ms}

    bench.measure({"parallel": measure})


def join_checks(bench: Bench) -> None:
    """One epoch of the reference workload, since some checks come once for each loop."""
    job = Job(SHORT_REFERENCE, *bench.size((235, 20), (8, 4)))
    bench.measure({"join": partial(_checked, job, Script(join=True, probe=partial(_time_in, JOIN_CHECKS)))})
