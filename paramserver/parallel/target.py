"""What a call of a parallel module or function goes through first: spread it, or compute it whole and say why."""

import collections
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paramserver.launch.interrupts import ctrl_c_postponed
from paramserver.parallel import one_thread, reads
from paramserver.parallel.dealing import Dealing
from paramserver.parallel.forms import Forms
from paramserver.parallel.report import Report
from paramserver.parallel.spreading import Spreader
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.parallel.workforce import Workforce
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import internals
from paramserver.shares import reachable, withholding
from paramserver.shares.batch import Batch
from paramserver.shares.compute import running
from paramserver.shares.doubt import Doubt, NotFinite, Raised, TooSmall, Unready
from paramserver.shares.options import Options

_NO_WORKER = "there was no worker"
_names: collections.Counter[str] = collections.Counter()


class Target:
    def __init__(self, target: Any, inner: Callable[..., Any], options: Options, workforce: Workforce | None) -> None:
        """`inner` computes a call as plain PyTorch would."""
        self.inner, self._options, self._workforce = inner, options, workforce
        self._signature_of = target.forward if isinstance(target, nn.Module) else target
        self.report = Report(_name(target))
        self._lock = threading.RLock()
        """Keeps other threads out while the target is changed for a check, a share or a replay."""
        forms = Forms(target, workforce, self.report, self._lock)
        self._spreader = Spreader(forms, options, workforce, self.report)
        self._dealing = workforce and Dealing(forms, options, workforce, self.report)
        self._untraced: Callable[..., Any] | None = None
        self._plain = workforce is None and options.max_share is None and options.keep is None

    def __reduce__(self) -> Any:
        """A copy of a parallel module is a plain one, also where its class copies every attribute."""
        return type(None), ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._plain:
            return self.inner(*args, **kwargs)
        if running.inside:
            self.report.nested = True
            return self.inner(*args, **kwargs)
        if self._untraced is None:
            if internals.COMPILER not in sys.modules:
                return self._call(args, kwargs)
            # `torch.compile` around a parallel call must not trace our own code.
            self._untraced = torch.compiler.disable(self._call)
        return self._untraced(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if internals.in_backward():
            self.report.nested = True
            return self._whole(args, kwargs)
        if self._workforce is None and self._options.max_share is None:
            return self._whole(args, kwargs)
        self.report.called = True
        args, kwargs = reads.with_values((args, kwargs))
        # The target and torch's modes are changed for a while, and an exception could break off putting them back.
        with ctrl_c_postponed(), self._lock:
            return self._spread_or_not(args, kwargs)

    def _spread_or_not(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options, workforce = self._options, self._workforce
        with_workers = workforce is not None and workforce.has_workers()
        size, by_workers, doubt, stopwatch, began = 0, 0, None, Stopwatch(), time.perf_counter()
        if self._dealing:
            self._dealing.why_not = ""
        try:
            batch = Batch(args, kwargs, options.dim, self._signature_of)
            size = batch.size
            if not with_workers and size <= (options.max_share or size):
                raise Unready(_NO_WORKER)
            one_thread.refuse_another()
            output, by_workers = self._spreader.spread(batch, stopwatch if with_workers else None)
        except Doubt as found:
            doubt = found.bare() if with_workers or options.max_share else Unready(_NO_WORKER)
        if doubt:
            output, by_workers = self._fall_back(args, kwargs, doubt, size, stopwatch)
            size = max(size, by_workers, 1)
        cause = None if by_workers else doubt.cause if doubt else self._spreader.why_alone
        if cause and stopwatch.planned and stopwatch.planned[1].in_turn and self.report.takes_turns:
            cause = "its worker's answer could not be used" if stopwatch.planned[1].workers else None
        elif cause and self._dealing and (why := self._dealing.why_not) and why != cause:
            cause = f"{cause}, and {why}"
        if cause:
            self.report.stayed(cause)
        else:
            self.report.spread += 1
            self.report.samples += size
            self.report.by_workers += by_workers
        if workforce and not workforce.closed:
            planner, plan = stopwatch.planned or (None, None)
            # A call that was to be spread and fell back times neither way.
            if plan and (plan.in_turn or not (doubt and plan.workers)):
                stopwatch.forward_done(output, (args, kwargs), workforce.note)
            shares = list(plan.shares.values()) if plan and not doubt else [size]
            workforce.trace.add(self.report.name, began, time.perf_counter(), shares=shares, alone_because=cause)
            training = torch.is_grad_enabled()
            workforce.accounting.called(
                self.report.name, size, training=training, whole_because=cause, spread=by_workers, planner=planner
            )
        return output

    def _fall_back(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], doubt: Doubt, size: int, stopwatch: Stopwatch
    ) -> tuple[Any, int]:
        name, most = self.report.name, self._options.max_share
        if most is not None and size > most:
            raise UsageError(f"{name} got {size} samples, over max_share={most}, and cannot be cut, because {doubt}")
        if self._options.strict and not isinstance(doubt, Unready | NotFinite) and not isinstance(doubt, Raised):
            raise UsageError(f"{name} is strict, and would be computed on the server alone, because {doubt}")
        uncut = isinstance(doubt, TooSmall) or not (isinstance(doubt, Unready | NotFinite) or self._options.strict)
        dealt = None
        if uncut and self._dealing and torch.is_grad_enabled() and self._workforce and self._workforce.has_peers:
            dealt = self._dealing.deal(Batch.whole(args, kwargs, size), stopwatch)
        output, by_workers = dealt or (self._whole(args, kwargs), 0)
        # Only now, since if the whole batch raises too, the script's own traceback is all that there is to say.
        if self._options.strict and not isinstance(doubt, Unready | NotFinite):
            raise UsageError(f"{name} is strict, and would be computed on the server alone, because {doubt}")
        if not isinstance(doubt, Unready):
            self.report.warn(doubt)
        if by_workers:
            self.report.dealt(doubt)
        return output, by_workers

    def _whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        running.inside = True
        try:
            output = self.inner(*args, **kwargs)
        finally:
            running.inside = False
        if self._options.keep is not None and torch.is_grad_enabled():
            withholding.kept_keys(output, self._options.keep)
        return output


def _name(target: Any) -> str:
    while isinstance(target, functools.partial):
        target = target.func
    if reachable.is_compiled(target):
        target = internals.uncompiled_module(target)
    name = (
        type(target).__name__ if isinstance(target, nn.Module) else getattr(target, "__name__", type(target).__name__)
    )
    name = name.strip("<>")
    _names[name] += 1
    return name if _names[name] == 1 else f"{name}#{_names[name]}"


def wrap(
    target: Any, options: Options, workforce: Workforce | None, at_end: Callable[[Callable[[], None]], None]
) -> Any:
    if isinstance(target, nn.Module):
        # The hook that `Module.compile` uses. It changes neither the class nor `forward`, and copies leave it out.
        inner = vars(target).get(internals.CALL) or internals.plain_call(target)
        call = Target(target, inner.inner if isinstance(inner, Target) else inner, options, workforce)
        vars(target)[internals.CALL] = call
        wrapped = target
    else:
        function = target.__wrapped__ if target in reachable.WRAPPERS else target
        call = Target(function, function, options, workforce)

        @functools.wraps(function, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        reachable.WRAPPERS.add(wrapped)
    if workforce:
        at_end(call.report.close)
    return wrapped
