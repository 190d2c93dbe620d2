"""A module, a part of one, or a function. Each call is cut, or dealt whole to one machine, or stays with a reason."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from paramserver.core.planner import Planner
from paramserver.parallel import one_thread
from paramserver.parallel.dealing import Dealing
from paramserver.parallel.forms import Forms
from paramserver.parallel.report import Report
from paramserver.parallel.spreading import Spreader
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.parallel.workforce import NO_WORKER, Workforce
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import devices
from paramserver.shares import written
from paramserver.shares.batch import Batch, first_that_serves, function_of, likeliest_device
from paramserver.shares.doubt import Doubt, NotFinite, Raised, TooSmall, Unready
from paramserver.shares.options import Options


class Outcome(NamedTuple):
    """Of one call."""

    output: Any
    size: int
    by_workers: int = 0
    """The samples that they computed."""
    cause: str | None = None
    """Why it stayed on the server."""
    doubt: Doubt | None = None
    """Why it was not cut."""
    planner: Planner | None = None
    undealt: bool = False
    """It could not go whole to another machine either, although gradients accumulate."""


class Spreadable:
    def __init__(
        self, target: Any, options: Options, workforce: Workforce | None, report: Report, lock: threading.RLock
    ) -> None:
        """`lock` keeps other threads out while the target is changed for a check, a share or a replay."""
        self._options, self._workforce, self._report = options, workforce, report
        self._signature_of = function_of(target)
        self._forms = forms = Forms(target, workforce, report, lock)
        self._spreader = Spreader(forms, options, workforce, report)
        self._dealing = workforce and Dealing(forms, options, workforce, report)

    def readings(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Batch]:
        return Batch.readings(args, kwargs, self._options.dim, self._signature_of)

    def call(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        readings: Sequence[Batch],
        plain: Callable[[], Any],
        *,
        with_workers: bool,
    ) -> Outcome:
        """`plain` computes it on the server alone."""
        device = self._forms.latest.device if self._forms.latest else likeliest_device(readings)
        # What the device has yet to do for the script is no part of this call.
        began = devices.now(device) if with_workers else time.perf_counter()
        workforce, most, stopwatch = self._workforce, self._options.max_share, Stopwatch(device)
        size, doubt, why_not = readings[0].size if readings else 0, None, ""

        def cut(batch: Batch) -> tuple[Any, int, int]:
            if not with_workers and batch.size <= (most or batch.size):
                raise Unready(NO_WORKER)
            one_thread.refuse_another()
            return *self._spreader.spread(batch, stopwatch if with_workers else None), batch.size

        try:
            output, by_workers, size = first_that_serves(readings, cut)
        except Doubt as found:
            doubt = found.bare() if with_workers or most else Unready(NO_WORKER)
        if doubt:
            self._refuse_falling_back(doubt, size, beforehand=True)
            dealt = self._deal(args, kwargs, size, doubt, stopwatch)
            why_not = dealt if isinstance(dealt, str) else ""
            output, by_workers = (plain(), 0) if isinstance(dealt, str) else dealt
            # Only now, since if the whole batch raises too, the script's own traceback is all that there is to say.
            self._refuse_falling_back(doubt, size, beforehand=False)
            size = max(size, by_workers, 1)
            if by_workers:
                self._report.dealt(doubt)
        planner, plan = stopwatch.planned or (None, None)
        cause = None if by_workers else doubt.cause if doubt else self._spreader.why_alone
        if cause and plan and plan.in_turn and self._report.takes_turns:
            cause = "its worker's answer could not be used" if plan.workers else None
        elif cause and why_not not in ("", cause):
            cause = f"{cause}, and {why_not}"
        if workforce and not workforce.closed:
            # A call that was to be spread and fell back times neither way.
            if plan and (plan.in_turn or not (doubt and plan.workers)):
                stopwatch.forward_done(output, (args, kwargs), workforce.note)
            shares = list(plan.shares.values()) if plan and not doubt else [size]
            workforce.trace.add(self._report.name, began, time.perf_counter(), shares=shares, alone_because=cause)
        undealt = bool(why_not and self._dealing and not self._dealing.is_waiting(why_not))
        return Outcome(written.applied(output, args, kwargs), size, by_workers, cause, doubt, planner, undealt)

    def _refuse_falling_back(self, doubt: Doubt, size: int, *, beforehand: bool) -> None:
        name, most = self._report.name, self._options.max_share
        if most is not None and size > most:
            raise UsageError(f"{name} got {size} samples, over max_share={most}, and cannot be cut, because {doubt}")
        harmless = isinstance(doubt, Unready | NotFinite) or (beforehand and isinstance(doubt, Raised))
        if self._options.strict and not harmless:
            raise UsageError(f"{name} is strict, and would be computed on the server alone, because {doubt}")

    def _deal(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], size: int, doubt: Doubt, stopwatch: Stopwatch
    ) -> tuple[Any, int] | str:
        uncut = isinstance(doubt, TooSmall) or not (isinstance(doubt, Unready | NotFinite) or self._options.strict)
        if uncut and self._dealing and torch.is_grad_enabled() and self._workforce and self._workforce.has_peers:
            return self._dealing.deal(Batch.whole(args, kwargs, size), stopwatch)
        return ""
