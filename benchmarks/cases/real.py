"""Ordinary models that really compute, on two hosts with a core each."""

import math
import time
from functools import partial
from statistics import mean
from typing import Any

from benchmarks.bench import Bench
from benchmarks.ordinary import WORKLOADS, Ordinary
from benchmarks.results import FIRST_STEPS, LINKS, Figures
from benchmarks.turns import turns

TURN_SECONDS = 1.4
"""One machine's counted steps of a turn take at least this long."""
LEAST_ROUNDS = 2
HOPELESS = 1.5
"""Where the gradients alone take this many of one machine's steps to cross the link, DDP gets one short turn."""


def _counts(status: dict[str, Any]) -> tuple[int, int, int]:
    """The calls that were spread, all calls, and the samples that workers computed."""
    targets = status["parallel"]["targets"]
    spread, whole = sum(each["spread"] for each in targets), sum(sum(each["whole"].values()) for each in targets)
    return spread, spread + whole, sum(each["samples"] for each in status["workers"] + status["departed"])


def _measure(bench: Bench, workload: Ordinary, mbit: int) -> Figures:
    first_steps = bench.size(FIRST_STEPS, 2)
    with turns(workload, mbit) as running:
        cold, warm = running.take("one-process", 2)
        length = bench.size(math.ceil(TURN_SECONDS / warm), 1)
        earlier = [warm, *running.take("one-process", length - 1)]
        first = running.take("parallel", first_steps)
        before = _counts(running.status())

        lengths = dict.fromkeys(("one-process", "parallel", "ddp", "limit"), length)
        if workload.power_sgd:
            running.take("ddp", 3)  # The hook sends its first two steps whole.
        if hopeless := not workload.power_sgd and 8 * workload.trained_bytes() / (mbit * 1e6) > HOPELESS * warm:
            lengths["ddp"] = 1
        rounds: dict[str, list[float]] = {name: [] for name in lengths}
        deadline = time.monotonic() + bench.size(bench.seconds, 0)
        while True:
            began = time.monotonic()
            for name, steps in lengths.items():
                rounds[name].append(1000 * mean(running.take(name, 1 + steps)[1:]))
            if hopeless:
                lengths.pop("ddp", None)
            now = time.monotonic()
            if len(rounds["parallel"]) >= bench.size(LEAST_ROUNDS, 1) and now + (now - began) / 2 > deadline:
                break
        spread, calls, samples = (now - then for now, then in zip(_counts(running.status()), before, strict=True))

    alone = cold + (first_steps - 1) * mean([mean(earlier), rounds["one-process"][0] / 1000])
    step = min(len(running.steps[name]) for name in lengths if name != "limit")
    return {
        "ms": rounds["parallel"],
        "plain_ms": rounds["one-process"],
        "ddp_ms": rounds["ddp"],
        "limit_ms": rounds["limit"],
        "spread": spread / calls,
        "by_workers": samples / (calls * workload.call_size),
        "first_ms": [round(1000 * each) for each in first],
        "first_plain_ms": 1000 * alone,
        "loss_step": step,
        "losses": {
            name: taken[step - 1].loss for name, taken in running.steps.items() if name != "limit" and taken[step - 1 :]
        },
    }


def real(bench: Bench) -> None:
    bench.measure(
        {
            f"{name}-{link}": partial(_measure, bench, WORKLOADS[name], LINKS[link])
            for name in bench.workloads or WORKLOADS
            for link in bench.links or LINKS
        }
    )
