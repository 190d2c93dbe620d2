"""`max_share` on one machine, beside accumulating by hand."""

import time
from functools import partial

import paramserver
from benchmarks.bench import Bench
from benchmarks.launch import in_own_process
from benchmarks.ordinary import WORKLOADS, Ordinary
from benchmarks.results import Figures
from benchmarks.turns import keep_freed_memory

STEPS, WARMUP = 10, 2


def _measure(bench: Bench, workload: Ordinary) -> Figures:
    keep_freed_memory()
    (model, optimizer), by_hand = workload.copy(), workload.copy()
    sides = [(paramserver.parallel(model, max_share=workload.call_size), optimizer), by_hand]
    ms: list[list[float]] = [[], []]
    losses = [0.0, 0.0]
    for step in range(bench.size(STEPS, WARMUP + 1)):
        for side in (step % 2, 1 - step % 2):
            (model, optimizer), began, losses[side] = sides[side], time.perf_counter(), 0.0
            calls = workload.batch(step) if side else [workload.whole_batch(step)]
            for batch in calls:
                (loss := workload.loss(model, batch) / len(calls)).backward()
                losses[side] += loss.item()
            optimizer.step()
            optimizer.zero_grad()
            ms[side].append(1000 * (time.perf_counter() - began))
    return {"ms": ms[0][WARMUP:], "plain_ms": ms[1][WARMUP:], "losses": losses}


def max_share(bench: Bench) -> None:
    accumulating = [name for name, each in WORKLOADS.items() if each.calls > 1 and each.call_size > 1]
    bench.measure({name: partial(in_own_process, partial(_measure, bench, WORKLOADS[name])) for name in accumulating})
