"""Checks and times the shares of one call on this machine alone. Like the check, it leaves no trace."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from paramserver.core.forecast import CallCost
from paramserver.parallel import forms
from paramserver.parallel.dealing import refuse_arguments
from paramserver.parallel.forms import Forms
from paramserver.parallel.profiling import Arguments
from paramserver.parallel.report import Report
from paramserver.parallel.spreading import TOO_SMALL, Attempt, Spreader
from paramserver.protocol.tensors import devices
from paramserver.shares import check, compute
from paramserver.shares.batch import Batch, first_that_serves, function_of
from paramserver.shares.compute import Conditions
from paramserver.shares.doubt import Doubt, TooSmall
from paramserver.shares.following.exchange import Live, doubled
from paramserver.shares.held import Held
from paramserver.shares.options import Options

_REPEATS, _SECONDS = 7, 3.0
"""The most times that each size is timed, and the seconds after which twice is enough."""


def rehearse(target: Any, name: str, options: Options, arguments: Arguments, work: CallCost) -> dict[str, float]:
    """The fields of its Work that shares show better than a profile does. Raises the Doubt if it cannot be cut."""
    report = Report(name)
    rehearser = _Rehearser(Forms(target, None, report, threading.RLock()), options, None, report)
    readings = Batch.readings(*arguments, options.dim, function_of(target))
    timed = first_that_serves(readings, rehearser.timings)
    fitted = work._replace(samples=timed.samples).fitted(timed.half, timed.smallest)
    return {"samples": fitted.samples, "fixed": fitted.fixed, "growing": fitted.growing, "exchanges": timed.exchanges}


def could_be_dealt(target: Any, name: str, arguments: Arguments) -> bool:
    target_forms, batch = Forms(target, None, Report(name), threading.RLock()), Batch.whole(*arguments, 1)
    try:
        forms.refuse_transforms()
        held = target_forms.current(batch)
        held.refuse_what_cannot_be_shared()
        refuse_arguments(batch.piece(range(1), held.state.names))
        held.program(target_forms.number, name, None)
    except Doubt:
        return False
    return True


class _Timings(NamedTuple):
    """Times and sizes are parts of the whole batch's."""

    samples: int
    half: float
    smallest: tuple[float, float]
    """The size of a small share, and its time."""
    exchanges: int


class _Rehearser(Spreader):
    def timings(self, batch: Batch) -> _Timings:
        return self._attempted(batch, None, self._timed)

    def _timed(self, held: Held, attempt: Attempt) -> _Timings:
        batch, checks = attempt.batch, attempt.checks
        held.refuse_what_cannot_be_shared()
        checks.due(batch.size)
        self._check(held, attempt)
        held.program(self._forms.number, self._report.name, None)
        if batch.size < 2 * (least := checks.verdict.least):
            raise TooSmall(TOO_SMALL)
        self._refuse_losing_a_graph(checks.verdict)
        conditions, small = self._conditions(held, attempt), max(least, batch.size // 8)
        exchanges: list[int] = []

        def share(size: int) -> None:
            with held.isolated(batch.piece(range(size), held.state.names)) as (piece, leaves):
                live = Live(doubled)
                twice = conditions._replace(total=2 * size, knowledge=conditions.knowledge._replace(guesses={}))
                computed = held.machine.forward(piece, twice, live)
                exchanges.append(len(live.log))
                _backward(held, computed, leaves, twice)

        def whole() -> None:
            with held.isolated(batch.piece(range(batch.size), held.state.names)) as (piece, leaves):
                plain = conditions._replace(whole=True, purpose="read")
                _backward(held, held.machine.forward(piece, plain, Live()), leaves, plain)

        all_of_it, half, few = _quickest([whole, lambda: share(batch.size // 2), lambda: share(small)], held.device)
        return _Timings(batch.size, half / all_of_it, (small / batch.size, few / all_of_it), exchanges[0])


def _backward(held: Held, computed: compute.Computed, leaves: list[torch.Tensor], conditions: Conditions) -> None:
    seeds = {at: torch.ones_like(each) for at, each in enumerate(computed.tensors) if each.requires_grad}
    if conditions.modes.gradients:
        check.backward_aside(held, computed, seeds, leaves, conditions, retain=computed.tracer.met_a_graph)


def _quickest(jobs: list[Callable[[], None]], device: torch.device) -> list[float]:
    """They take turns, so that a machine's changes of speed touch all alike."""
    found, began = [float("inf")] * len(jobs), time.perf_counter()
    for repeat in range(_REPEATS):
        if repeat > 1 and time.perf_counter() - began > _SECONDS:
            break
        for at, job in enumerate(jobs):
            start = devices.now(device)
            job()
            found[at] = min(found[at], devices.now(device) - start)
    return found
