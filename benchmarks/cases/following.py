"""What the result of one process costs: following the batch, the checks, and BatchNorm's exchanges."""

import math
import operator
import random
import threading
import time
from collections.abc import Callable
from functools import partial
from statistics import mean, median
from typing import Any

from torch import nn

from benchmarks.bench import Bench
from benchmarks.cases.real import LEAST_ROUNDS, TURN_SECONDS
from benchmarks.launch import in_own_process
from benchmarks.ordinary import WORKLOADS, Ordinary
from benchmarks.results import DELAYS, FIRST_STEPS, LINKS, Figures
from benchmarks.turns import turns
from paramserver.shares import check
from paramserver.shares.batch import Batch
from paramserver.shares.compute import Conditions
from paramserver.shares.following.exchange import Live
from paramserver.shares.held import Held
from paramserver.shares.torch_modes import Modes
from paramserver.shares.verdict import Verdict
from paramserver.shares.withholding import Reading

STEPS = 1000
LATER_CHECKS = 1.4
"""In so many steps, on average: one at call 64, and the next 512 to 1,536 calls after it."""


def _seconds(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return time.thread_time() - began


def costs(model: nn.Module, batch: Batch, samples: int, rounds: int) -> Figures:
    """The first check, a later one, and what following and watching add to the forward of a share."""
    held, verdict = Held({"model": model}, batch.device, threading.RLock()), Verdict()
    conditions = Conditions(Modes.now(held.device), batch.size, Reading(hides=True), False, {}, {}, verdict.knowledge)
    checked = partial(check.check, held, batch, [range(batch.size)], conditions, verdict, random.Random(0))
    first, verdict.thorough = _seconds(checked), True
    later = _seconds(checked)
    piece, conditions = batch.piece(range(samples), held.state.names), conditions._replace(knowledge=verdict.knowledge)
    sides = [
        lambda: held.machine.forward(piece, conditions, Live(), held.snapshot),
        partial(model, *piece.arguments.roots["args"], **piece.arguments.roots["kwargs"]),
    ]
    seconds: list[list[float]] = [[], []]
    for number in range(rounds):
        for side in (number % 2, 1 - number % 2):
            seconds[side].append(_seconds(sides[side]))
    added = median(map(operator.sub, *seconds))
    return {"first_check_ms": 1000 * first, "check_ms": 1000 * later, "following_ms": 1000 * added}


def _following(bench: Bench, workload: Ordinary) -> Figures:
    model, optimizer = workload.copy()
    given: list[Any] = []
    with model.register_forward_pre_hook(lambda _, *arguments: given.extend(arguments), with_kwargs=True):
        workload.loss(model, workload.batch(0)[0]).backward()

    def half_a_step() -> None:
        for call in workload.batch(0, 0, 2):
            workload.loss(model, call).backward()
        optimizer.step()

    step = [1000 * _seconds(half_a_step) for _ in range(bench.size(4, 2))][1:]
    figures = costs(model, Batch.readings(*given, 0, model)[0], 2, bench.size(60, 2))
    checks = (figures["first_check_ms"] + LATER_CHECKS * figures["check_ms"]) / STEPS
    return figures | {"ms": step, "steps": STEPS, "checks_ms": workload.calls * figures["following_ms"] + checks}


def following(bench: Bench) -> None:
    cut = [name for name in bench.workloads or WORKLOADS if WORKLOADS[name].call_size > 1 and WORKLOADS[name].trains]
    bench.measure({name: partial(in_own_process, partial(_following, bench, WORKLOADS[name])) for name in cut})


def _batch_norm(bench: Bench, delay: float) -> Figures:
    with turns(WORKLOADS["resnet-20"], LINKS["1gbit"], delay) as running:
        length = bench.size(math.ceil(TURN_SECONDS / running.take("one-process", 2)[1]), 1)
        rounds: dict[str, list[float]] = {"parallel": [], "share": [], "one-process": []}
        for name in ("parallel", "share"):
            running.take(name, bench.size(FIRST_STEPS, 2))
        deadline = time.monotonic() + bench.size(bench.seconds, 0)
        while len(rounds["share"]) < bench.size(LEAST_ROUNDS, 1) or time.monotonic() < deadline:
            for name, taken in rounds.items():
                taken.append(1000 * mean(running.take(name, 1 + length)[1:]))
        targets = running.status()["parallel"]["targets"]
    step = len(running.steps["one-process"])
    return {
        "ms": rounds["parallel"],
        "share_ms": rounds["share"],
        "plain_ms": rounds["one-process"],
        "spread": [each["spread"] / (each["spread"] + sum(each["whole"].values())) for each in targets],
        "loss_step": step,
        "losses": {name: running.steps[name][step - 1].loss for name in rounds},
    }


def batch_norm(bench: Bench) -> None:
    bench.measure({name: partial(_batch_norm, bench, delay) for name, delay in DELAYS.items()})
