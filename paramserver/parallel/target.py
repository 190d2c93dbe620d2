"""What a call of a parallel module or function goes through first. It is spread if it can be, and accounted for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paramserver.core import outlook
from paramserver.launch.interrupts import ctrl_c_postponed
from paramserver.monitor import estimate
from paramserver.monitor.status import UpdateTiming
from paramserver.parallel import reads, repeated_draws, submodules
from paramserver.parallel.entries import Entries, Entry
from paramserver.parallel.parts import Parts
from paramserver.parallel.report import Report
from paramserver.parallel.spreadable import Outcome, Spreadable
from paramserver.parallel.summary import Summary
from paramserver.parallel.workforce import NO_GAIN, NOT_READY, Workforce
from paramserver.protocol.tensors import internals
from paramserver.shares import withholding
from paramserver.shares.batch import likeliest_device
from paramserver.shares.doubt import ACCUMULATE, Elsewhere, TooSmall, Unready
from paramserver.shares.options import Options
from paramserver.shares.reachable import State

_FORECAST_ERROR = 0.2


class Target(Entry):
    def __init__(
        self, target: Any, name: str, options: Options, root: Entry | None, workforce: Workforce | None
    ) -> None:
        super().__init__(target, name, options, root)
        self._workforce, self._draws = workforce, repeated_draws.RepeatedDraws()
        self.report = report = Report(name, of_a_library=submodules.is_a_librarys(target))
        self._whole, self._parts = Spreadable(target, options, workforce, report, self.lock), None
        if workforce and isinstance(target, nn.Module) and options.has_parts:
            self._parts = Parts(target, self._whole, options, workforce, report, self.lock)
        named = self._parts.named if self._parts else lambda: ([], 1.0)
        family = root.report if isinstance(root, Target) else report
        if root:
            (family.methods if options.asked_for else family.children).append(report)
        self._summary = Summary(report, family, named, self._advice, self._improvement)
        self._change: str | None = None
        self.is_plain = workforce is None and options.max_share is None and options.keep is None

    def nested(self) -> None:
        self.report.nested = True

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if internals.in_backward():
            self.nested()
            return self._plain(args, kwargs)
        if self._workforce is None and self.options.max_share is None:
            return self._plain(args, kwargs)
        self.report.called = True
        args, kwargs = reads.with_values((args, kwargs))
        # The target and torch's modes are changed for a while, and an exception could break off putting them back.
        with ctrl_c_postponed(), self.lock:
            with_workers = self._workforce is not None and self._workforce.has_workers()
            readings, plain = self._whole.readings(args, kwargs), partial(self._plain, args, kwargs)
            steps = self._workforce.accounting.steps if self._workforce else 0
            with self._draws.around(likeliest_device(readings), steps):
                if self._draws.seen and getattr(self.target, "training", True) and self._shares_vary:
                    doubt = repeated_draws.DOUBT
                    outcome = Outcome(plain(), readings[0].size if readings else 1, cause=doubt.cause, doubt=doubt)
                else:
                    way = self._parts or self._whole
                    outcome = way.call(args, kwargs, readings, plain, with_workers=with_workers)
            self._account(outcome)
        return outcome.output

    @property
    def _shares_vary(self) -> bool:
        return bool(self._workforce and not self._workforce.even) and not self.options.max_share

    def _plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = self.plain(args, kwargs)
        if self.options.keep is not None and torch.is_grad_enabled():
            withholding.kept_keys(output, self.options.keep)
        return output

    def _account(self, outcome: Outcome) -> None:
        report, workforce, training = self.report, self._workforce, torch.is_grad_enabled()
        doubt = None if isinstance(outcome.doubt, Unready) else outcome.doubt
        if doubt and not report.has_warned_of(doubt.cause):
            parts_may_help = self._parts and not isinstance(doubt, Elsewhere) and self._parts.has_others()
            if not parts_may_help:
                report.warn(doubt)
        report.count(outcome.size, outcome.by_workers, outcome.cause)
        if workforce and not workforce.closed:
            workforce.accounting.called(
                report.name,
                outcome.size,
                training=training,
                whole_because=outcome.cause,
                spread=outcome.by_workers,
                planner=outcome.planner,
                loading=NOT_READY in (outcome.cause or ""),
            )
            if training or not workforce.accounting.steps:
                self._summary.add(outcome, training=training)
                workforce.accounting.spreading[report.name] = self._summary.spreading

    def _advice(self, cause: str | None) -> str:
        way, workforce = self._parts and self._parts.latest, self._workforce
        if not (way and workforce and (profile := way.selection.profile)):
            return ""
        if cause and isinstance(way.doubt, TooSmall) and way.selection.calls < 2:
            return f"{ACCUMULATE} Or use a larger batch."
        if cause is None or not cause.endswith(NO_GAIN):
            return f"As a whole it is not cut, because {way.doubt.cause}." if way.doubt and not cause else ""
        use = outlook.Use(profile, way.selection.findings, way.selection.calls)
        step, network = _step_alone(use, workforce.accounting.monitor.recent()), workforce.network()
        # Where the forecast is wrong already, as for workers that share the server's cores, it can rule nothing out.
        change, is_wrong = outlook.best_change(step, network), outlook.gain(step, network) >= outlook.HELPS
        return "" if is_wrong and not change else estimate.advice(change, helps=False)

    def _improvement(self) -> str | None:
        way, workforce = self._parts and self._parts.latest, self._workforce
        if not (way and workforce and (profile := way.selection.profile)):
            return None
        timing, measured = workforce.accounting.monitor.recent(), workforce.accounting.speedup.times()
        if not (timing and measured):
            return None
        step = _step_alone(outlook.Use(profile, way.selection.findings, way.selection.calls), timing, measured)
        # A forecast that misses the present gain says nothing of another.
        if abs(outlook.gain(step, network := workforce.network()) / measured - 1) > _FORECAST_ERROR:
            return None
        change = outlook.best_change(step, network)
        # One long pause, as for an evaluation, can look like slow loading.
        lasts, self._change = change and self._change == change.kind, change and change.kind
        worthwhile = lasts and change and change.gain >= outlook.HELPS * measured
        return estimate.advice(change, helps=True) if worthwhile else None

    def stepped(self, optimizer: Optimizer) -> None:
        if isinstance(self.target, nn.Module) and not self.report.is_used:
            trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
            if not trained.isdisjoint(map(id, self.target.parameters())):
                self.report.never_called(yet=True)


def _step_alone(use: outlook.Use, timing: UpdateTiming | None, speedup: float = 1.0) -> outlook.Step:
    """What the steps of `timing`, which had this `speedup`, would be on the server alone."""
    seconds, loading = (timing.seconds / timing.steps, timing.split()["loading"]) if timing else (0.0, 0.0)
    return outlook.Step([use], max(0.0, speedup * seconds - loading - use.seconds), loading)


def wrap(
    target: Any, options: Options, workforce: Workforce | None, at_end: Callable[[Callable[[], None]], None]
) -> Any:
    if workforce:
        workforce.uses(lambda: State({"": target}).installed_modules())
    entries = Entries(target, options, partial(Target, workforce=workforce), beside_the_call=workforce is not None)
    if workforce:
        workforce.at_first_steps(entries.stepped)
        assert isinstance(entries.root, Target)
        at_end(entries.root.report.close)
    return entries.wrapped
