"""Do the default codec and local steps keep their accuracy on other models? Nothing here is timed."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import mean

from benchmarks import peers
from benchmarks.cluster import Script, cluster, codec, train
from benchmarks.job import LOCAL_STEPS, Job
from benchmarks.lan import UNLIMITED, link_name
from benchmarks.report import Bench, Case, Row
from benchmarks.timing import Outcome
from benchmarks.workloads import WORKLOADS

SLOW_MBIT = 20
POINTS_ALLOWED = {"sync": 0.5, "local": 0.7}
LOSS_ALLOWED = 0.02


def _side_by_side(jobs: list[Job], script: Script) -> list[Outcome]:
    with ExitStack() as stack:
        clusters = [stack.enter_context(cluster(job, script)) for job in jobs]
        for running in clusters:
            running.start_workers()
        return [running.outcome() for running in clusters]


def _listed(outcomes: list[Outcome], digits: int) -> str:
    each = ", ".join(f"{outcome.score:.{digits}f}" for outcome in outcomes)
    return f"{mean(outcome.score for outcome in outcomes):.{digits}f} ({each})"


def confirm(name: str, bench: Bench) -> Iterator[Row]:
    workload = WORKLOADS[name]
    probe = Job(workload, bench.size(20, 8), 1, mbit=SLOW_MBIT)
    chosen = codec(bench.once(f"{name}, auto", partial(train, probe, Script({"compress": "auto"}))))
    steps, local_steps = bench.size((workload.steps, LOCAL_STEPS), (12, 3))
    jobs = [Job(workload, steps, 1, mbit=UNLIMITED, seed=seed) for seed in range(bench.size(3, 1))]
    exact = bench.once(f"{name}, exact", lambda: [peers.one_process(job) for job in jobs])
    for mode, points_allowed in POINTS_ALLOWED.items():
        settings = {"mode": mode, "compress": chosen, **({"local_steps": local_steps} if mode == "local" else {})}
        ours = bench.once(f"{name}, {mode}", partial(_side_by_side, jobs, Script(settings)))
        ours_mean, exact_mean = (mean(outcome.score for outcome in outcomes) for outcomes in (ours, exact))
        if workload.metric == "loss":
            change = ours_mean / exact_mean - 1
            digits, ratio, target, met = 3, f"{change:+.1%}", f"at most {LOSS_ALLOWED:+.0%}", change <= LOSS_ALLOWED
        else:
            lost = exact_mean - ours_mean
            digits, ratio, target, met = (
                2,
                f"{lost:.2f} points lost",
                f"at most {points_allowed}",
                lost <= points_allowed,
            )
        yield Row(
            f"{name}, `{mode}`, `{chosen}` (auto's choice on {link_name(SLOW_MBIT)}): test {workload.metric}",
            _listed(ours, digits),
            f"one process: {_listed(exact, digits)}",
            ratio,
            target,
            met,
        )


CASES: dict[str, Case] = {name: partial(confirm, name) for name in ("conv", "transformer")}
