"""Spreads a module whole or in parts. During a call, each part's own calls are led through its Spreadable."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from paramserver.core import parts as choosing
from paramserver.core.parts import WHOLE, Part
from paramserver.core.selection import Selection
from paramserver.parallel import submodules
from paramserver.parallel.profiling import Profiles, dimension_of
from paramserver.parallel.report import Report
from paramserver.parallel.spreadable import Outcome, Spreadable
from paramserver.parallel.workforce import NO_GAIN, NO_WORKER, Workforce
from paramserver.protocol.tensors import internals
from paramserver.shares.batch import Batch
from paramserver.shares.doubt import Doubt, Elsewhere, NotFinite, TooSmall, Unready
from paramserver.shares.options import Options

_KINDS = 8
"""Of calls, whose choices are kept."""

_LOOK_EVERY = 64
"""Calls. A profile is void once the script trains other parameters."""


@dataclass(eq=False)
class Way:
    """How the calls of one kind go."""

    selection: Selection
    profiles: Profiles
    trained: list[int]
    doubt: Doubt | None = None
    """Why the whole is not cut."""
    calls: int = 0
    steps: int = 0
    calls_by_then: int = 0


class _Known(NamedTuple):
    spreadable: Spreadable
    members: list[nn.Module]
    inner: Callable[..., Any]


class Parts:
    def __init__(
        self,
        module: nn.Module,
        whole: Spreadable,
        options: Options,
        workforce: Workforce,
        report: Report,
        lock: threading.RLock,
    ) -> None:
        self._module, self._whole, self._options = module, whole, options
        self._workforce, self._report, self._lock = workforce, report, lock
        self.latest: Way | None = None
        self._ways: dict[Hashable, Way] = {}
        self._known: dict[tuple[Part, int], _Known] = {}

    def call(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        readings: Sequence[Batch],
        plain: Callable[[], Any],
        *,
        with_workers: bool,
    ) -> Outcome:
        way = self.latest = self._way(readings)
        selection, sizes = way.selection, [each.size for each in readings] or [1]
        way.profiles.hand_over(selection.profiled)
        chosen = selection.next_call(self._workforce.network()) if with_workers else (WHOLE,)
        if set(chosen) - {WHOLE}:
            return self._in_parts(way, chosen, sizes, plain)
        if selection.wants_profile:
            plain = partial(way.profiles.take, plain, (args, kwargs), sizes)
        if not chosen:
            cause = "it was being timed" if selection.wants_profile else NO_GAIN
            return Outcome(plain(), sizes[0], cause=cause if with_workers else NO_WORKER)
        outcome = self._whole.call(args, kwargs, readings, plain, with_workers=with_workers)
        if _note(selection, WHOLE, outcome):
            way.doubt = outcome.doubt
        if outcome.undealt:
            selection.was_not_dealt()
        return outcome

    def has_others(self) -> bool:
        """Whether parts are yet to be tried, for calls like the latest."""
        assert self.latest
        self.latest.profiles.hand_over(self.latest.selection.profiled, at_once=not self.latest.selection.profile)
        return self.latest.selection.has_other_parts(self._workforce.network())

    def named(self) -> tuple[list[str], float]:
        """The parts for calls like the latest, and their fraction of its time. None are named for the whole."""
        selection = self.latest.selection if self.latest else None
        if not (selection and selection.profile and set(selection.parts) - {WHOLE}):
            return [], 1.0
        seconds = sum(times * work.alone for _, work, times in choosing.candidates(selection.profile, selection.parts))
        names = [submodules.name_of(each, self._report.name) for each in selection.parts]
        return names, seconds / selection.profile.seconds

    def _way(self, readings: Sequence[Batch]) -> Way:
        kind = (readings[0].kind(), readings[0].size > 1) if readings else None
        key = torch.is_grad_enabled(), self._module.training, kind
        way = self._ways.pop(key, None)
        if not way or (not way.calls % _LOOK_EVERY and way.trained != self._trained()):
            selection = Selection(even=self._workforce.even, asked_for=self._options.asked_for)
            way = Way(selection, Profiles(self._module), self._trained(), steps=self._workforce.accounting.steps)
        self._ways[key] = way
        if len(self._ways) > _KINDS:
            del self._ways[next(iter(self._ways))]
        if way.steps != (steps := self._workforce.accounting.steps):
            way.selection.stepped(way.calls - way.calls_by_then)
            way.steps, way.calls_by_then = steps, way.calls
        way.calls += 1
        return way

    def _trained(self) -> list[int]:
        return [id(each) for each in self._module.parameters() if each.requires_grad]

    def _in_parts(self, way: Way, chosen: Sequence[Part], sizes: Sequence[int], plain: Callable[[], Any]) -> Outcome:
        routes, outcomes, size = _Routes(), list[Outcome](), sizes[0]

        def through(part: Part, holder: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with routes.lifted():
                known = self._part(part, holder, dimension_of((args, kwargs), sizes))
                readings, plain = known.spreadable.readings(args, kwargs), partial(known.inner, *args, **kwargs)
                outcome = known.spreadable.call(args, kwargs, readings, plain, with_workers=True)
            if _note(way.selection, part, outcome) and outcome.cause:
                name = submodules.name_of(part, self._report.name)
                outcome = outcome._replace(cause=f"its part {name} could not be cut")
            outcomes.append(outcome._replace(output=None))
            return outcome.output

        for path in dict.fromkeys(part.path for part in chosen):
            runs = [part for part in chosen if part.path == path and part.run]
            if (holder := submodules.find(self._module, path)) is None or (runs and not submodules.is_a_row(holder)):
                continue
            calls = {part.run or range(0): partial(through, part, holder) for part in runs}
            route = partial(submodules.through_runs, holder, calls) if runs else partial(through, Part(path), holder)
            routes.add(holder, route)
        with routes.laid():
            output = plain()
        for part in chosen if not outcomes else ():
            way.selection.doubted(part, "it was not called")
        if not (spread := [each for each in outcomes if not each.cause]):
            return Outcome(output, size, cause=outcomes[0].cause if outcomes else "none of its parts was called")
        fraction = sum(each.by_workers / each.size for each in spread) / len(spread)
        return Outcome(output, size, max(1, round(size * fraction)), planner=spread[0].planner)

    def _part(self, part: Part, holder: nn.Module, dim: int) -> _Known:
        members = submodules.members_of(holder, part.run) if part.run else [holder]
        known = self._known.get((part, dim))
        if not known or list(map(id, known.members)) != list(map(id, members)):
            module = submodules.row_of(holder, part.run) if part.run else holder
            options = self._options.of_a_part(dim)
            report = Report(submodules.name_of(part, self._report.name), whole=self._report)
            spreadable = Spreadable(module, options, self._workforce, report, self._lock)
            known = self._known[part, dim] = _Known(spreadable, members, submodules.call_of(module))
        return known


def _note(selection: Selection, part: Part, outcome: Outcome) -> bool:
    """Returns whether anything speaks against cutting it."""
    doubt = outcome.doubt
    if not doubt and outcome.by_workers:
        selection.was_cut(part)
    if not doubt or (isinstance(doubt, Unready | NotFinite | Elsewhere) and not isinstance(doubt, TooSmall)):
        return False
    selection.doubted(part, doubt.cause)
    return True


class _Routes:
    """They are lifted while a part runs, so that a part which holds the others finds them alike in every call."""

    def __init__(self) -> None:
        self._routes: list[tuple[nn.Module, Callable[..., Any]]] = []
        self._stack, self._thread = contextlib.ExitStack(), threading.get_ident()

    def add(self, module: nn.Module, route: Callable[..., Any]) -> None:
        former = vars(module).get(internals.CALL) or internals.plain_call(module)

        def call(*args: Any, **kwargs: Any) -> Any:
            ours = not torch.compiler.is_compiling() and threading.get_ident() == self._thread
            return (route if ours and not internals.in_backward() else former)(*args, **kwargs)

        self._routes.append((module, call))

    def _lay(self) -> None:
        for module, call in self._routes:
            self._stack.enter_context(submodules.called_through(module, call))

    @contextlib.contextmanager
    def laid(self) -> Iterator[None]:
        with self._stack:
            self._lay()
            yield

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self._stack.close()
        try:
            yield
        finally:
            self._lay()
