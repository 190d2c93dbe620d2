"""`paramserver estimate`: times a script's first steps on this machine alone, rehearses the cutting, and ends it."""

import bisect
import contextlib
import itertools
import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from paramserver.core import parts
from paramserver.core.forecast import Network
from paramserver.core.outlook import LARGER, Step, Use
from paramserver.core.parts import WHOLE, Findings, Part, Profile
from paramserver.monitor import estimate, formatting
from paramserver.parallel import submodules
from paramserver.parallel.accounting import any_optimizer
from paramserver.parallel.entries import Entries, Entry
from paramserver.parallel.profiling import Arguments, Profiles, arguments_of_parts, dimension_of
from paramserver.parallel.rehearsal import could_be_dealt, rehearse
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import internals
from paramserver.shares.batch import Batch, function_of
from paramserver.shares.doubt import Doubt, TooSmall
from paramserver.shares.options import Options

FEWEST_STEPS, MOST_STEPS, SECONDS = 3, 40, 5.0
"""The first step is not timed. Quick steps go on until so many seconds have passed."""

EVALUATING = 30.0
"""Seconds of calls without gradients, after which no training is waited for."""

_MOST_ACCUMULATED = 256
"""Calls with gradients. If no step has come by then, the script's optimizer is taken to be for something else."""

_PROFILES, _REHEARSALS = 64, 24


@dataclass(eq=False)
class _Kind:
    """The calls of one entry, with gradients or without."""

    entry: Entry
    profiles: Profiles
    taken: list[Profile] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    """At which each call began."""
    findings: Findings = field(default_factory=Findings)
    doubt: Doubt | None = None
    rehearsed: bool = False
    stepless: bool = False
    """No optimizer's step is expected."""

    def profile(self) -> Profile:
        """The middling one, after the first."""
        self.profiles.hand_over(self.taken.append, at_once=not self.taken)
        ordered = sorted(self.taken[1:] or self.taken, key=lambda each: each.seconds / each.work.samples)
        return ordered[(len(ordered) - 1) // 2]


class Estimate:
    def __init__(self, script: str, before_ending: Callable[[], None], *, compresses: bool) -> None:
        self._script, self._before_ending, self._compresses = script, before_ending, compresses
        self._kinds: dict[tuple[Entry, bool], _Kind] = {}
        self._entries: list[Entries] = []
        self._ends: list[float] = []
        """Of the steps. Like all times here, they leave out our own."""
        self._began: list[float] = []
        """Of all calls."""
        self._thread: threading.Thread | None = None
        """The first that calls, which alone is timed."""
        self._aside, self._idle_steps = 0.0, 0
        register_optimizer_step_post_hook(self._stepped)

    def wrap(self, target: Any, options: Options) -> Any:
        self._entries.append(Entries(target, options, partial(_Timed, estimate=self), beside_the_call=True))
        return self._entries[-1].wrapped

    def _now(self) -> float:
        return time.perf_counter() - self._aside - sum(kind.profiles.seconds for kind in self._kinds.values())

    def _stepped(self, optimizer: Optimizer, *_: Any) -> None:
        if self._began and self._thread is not threading.current_thread():
            return
        for each in self._entries:
            each.stepped(optimizer, last=False)
        if not self._began:
            self._idle_steps += 1
            if self._idle_steps > MOST_STEPS:
                raise UsageError(
                    f"{self._script} took {MOST_STEPS} steps and never called what it gave to parallel(), nor a child "
                    "of it. Give parallel() the module that computes, and call what it returns."
                )
        elif self._ends and self._ends[-1] > self._began[-1]:
            # Optimizers that step one after another make one step.
            self._ends[-1] = self._now()
        else:
            self._ends.append(self._now())
            if _are_enough(self._ends, SECONDS, MOST_STEPS):
                self._finish()

    def call(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trains, plain = torch.is_grad_enabled(), partial(entry.plain, args, kwargs)
        self._thread = self._thread or threading.current_thread()
        if internals.in_backward() or self._thread is not threading.current_thread():
            return plain()
        kind = self._kinds.get((entry, trains)) or _Kind(
            entry, Profiles(entry.target, with_parts=entry.options.has_parts)
        )
        self._kinds[entry, trains] = kind
        kind.times.append(self._now())
        self._began.append(kind.times[-1])
        readings = Batch.readings(args, kwargs, entry.options.dim, function_of(entry.target))
        sizes = [each.size for each in readings] or [1]
        kind.profiles.hand_over(kind.taken.append)
        if self._ends or any(with_gradients for _, with_gradients in self._kinds) != trains:
            kind.stepless = False
        elif len(kind.times) == FEWEST_STEPS or len(kind.times) == _MOST_ACCUMULATED:
            with self._own_time():
                kind.stepless = not (trains and len(kind.times) == FEWEST_STEPS and any_optimizer())
        if (
            kind.stepless
            and kind.rehearsed
            and _are_enough(kind.times, *((SECONDS, MOST_STEPS) if trains else (EVALUATING, 0)))
        ):
            self._finish()
        if not kind.rehearsed and len(kind.times) >= FEWEST_STEPS and (kind.stepless or len(self._ends) > 1):
            return self._rehearse(kind, (args, kwargs), sizes)
        return plain() if len(kind.taken) >= _PROFILES else kind.profiles.take(plain, (args, kwargs), sizes)

    @contextlib.contextmanager
    def _own_time(self) -> Iterator[None]:
        began, aside = self._now(), self._aside
        yield
        self._aside = aside + self._now() - began

    def _bounds(self) -> list[float]:
        """Between the steps that are timed. With no optimizer, each call of the commonest kind is one."""
        return self._ends or max((kind.times for kind in self._kinds.values()), key=len, default=[])[1:]

    def _use(self, kind: _Kind) -> Use:
        bounds = self._bounds()
        calls = sum(bounds[0] <= each < bounds[-1] for each in kind.times)
        return Use(kind.profile(), kind.findings, calls / max(1, len(bounds) - 1))

    def _rehearse(self, kind: _Kind, arguments: Arguments, sizes: Sequence[int]) -> Any:
        """And then the call itself. Parts of a whole that can be cut are taken to be so too."""
        entry, findings, plain = kind.entry, kind.findings, partial(kind.entry.plain, *arguments)
        with self._own_time():
            use, kind.rehearsed = self._use(kind), True
            try:
                findings.measured[WHOLE] = rehearse(
                    entry.target, entry.name, entry.options, arguments, use.profile.work
                )
            except Doubt as doubt:
                kind.doubt, findings.dealt = doubt.bare(), could_be_dealt(entry.target, entry.name, arguments)
                findings.refused |= {WHOLE} if sizes[0] > 1 or not isinstance(doubt, TooSmall) else set()
        if not (kind.doubt and use.profile.children):
            return plain()
        output, of_parts = arguments_of_parts(entry.target, plain, arguments)
        with self._own_time():
            for part in itertools.islice(iter(partial(self._untried, use), None), _REHEARSALS):
                _rehearse_part(kind, use, part, of_parts, sizes)
        return output

    def _untried(self, use: Use) -> Part | None:
        networks, findings = estimate.networks(self._network()).values(), use.findings
        chosen = (part for each in networks for batch in (1, LARGER) for part in use.choice(each, batch=batch).parts)
        return next((p for p in chosen if p != WHOLE and not any(each.contains(p) for each in findings.measured)), None)

    def _network(self) -> Network:
        return Network(1, None, cores=torch.get_num_threads(), compresses=self._compresses)

    def _report(self) -> str:
        bounds = self._bounds()
        used = [(kind, use) for kind in self._kinds.values() if (use := self._use(kind)).calls]
        for kind in (kind for kind, _ in used if not kind.rehearsed):
            kind.findings.refused |= set(parts.every(kind.profile()))
        seconds = statistics.median_low(after - before for before, after in itertools.pairwise(bounds))
        waits = [self._began[bisect.bisect_left(self._began, end)] - end for end in bounds[:-1]]
        loading = min(seconds, statistics.median_low(waits))
        rest = max(0.0, seconds - loading - sum(use.seconds for _, use in used))
        step = Step([use for _, use in used], rest, loading)
        large = [(kind, use) for kind, use in used if use.seconds >= parts.SMALLEST * step.seconds] or used[:1]
        unit = (
            "step" if self._ends else "call" if any(trains for _, trains in self._kinds) else "call without gradients"
        )
        described = [_described(kind, use) for kind, use in large]
        return estimate.text(step, described, self._network(), unit=unit)

    def _show(self) -> None:
        sys.stderr.flush()
        sys.stdout.flush()
        with contextlib.redirect_stdout(sys.__stdout__):
            formatting.show(f"\n{self._report()}")

    def _finish(self) -> NoReturn:
        """The script's own clean-up is skipped, since that might save or upload a barely trained model."""
        self._before_ending()
        self._show()
        for child in multiprocessing.active_children():
            child.terminate()
        os._exit(0)

    def close(self, error: BaseException | None) -> None:
        """The script has ended by itself."""
        if error and not (isinstance(error, SystemExit) and not error.code):
            return
        if not self._kinds:
            raise UsageError(
                f"{self._script} ended without calling what it gave to parallel(), so there is no estimate."
            )
        if len(self._bounds()) < 2 or not any(kind.rehearsed for kind in self._kinds.values()):
            raise UsageError(
                f"{self._script} ended after {formatting.counted(len(self._ends), 'step')}, before an estimate could "
                f"be made. Give it more data or epochs, for at least {FEWEST_STEPS} steps."
            )
        self._show()


def _are_enough(times: Sequence[float], seconds: float, most: int) -> bool:
    return len(times) > FEWEST_STEPS and (times[-1] - times[0] > seconds or len(times) >= most > 0)


def _rehearse_part(kind: _Kind, use: Use, part: Part, of_parts: Mapping[str, Arguments], sizes: Sequence[int]) -> None:
    holder, [(_, work, _), *_] = kind.entry.target.get_submodule(part.path), parts.candidates(use.profile, [part])
    module = submodules.row_of(holder, part.run) if part.run else holder
    first = ".".join(filter(None, [part.path, next(module.named_children())[0] if part.run else ""]))
    try:
        options = kind.entry.options.of_a_part(dimension_of(of_parts[first], sizes))
        kind.findings.measured[part] = rehearse(module, part.path, options, of_parts[first], work)
    except (Doubt, KeyError):
        kind.findings.refused.add(part)


def _described(kind: _Kind, use: Use) -> estimate.Described:
    doubt = (
        kind.doubt.told(of_a_library=submodules.is_a_librarys(kind.entry.target), trains=False) if kind.doubt else None
    )
    name = kind.entry.name + ("" if use.profile.work.backward else ", without gradients,")
    return estimate.Described(name, use, partial(submodules.name_of, within=kind.entry.name), doubt)


class _Timed(Entry):
    def __init__(self, target: Any, name: str, options: Options, root: Entry | None, estimate: Estimate) -> None:
        super().__init__(target, name, options, root)
        self._estimate = estimate

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._estimate.call(self, args, kwargs)
