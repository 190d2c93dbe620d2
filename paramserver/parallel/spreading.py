"""Decides whether a call can be computed in shares, and has it computed. Any Doubt leaves everything as it was."""

import contextlib
import itertools
import operator
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from paramserver.core.splitting import Shares
from paramserver.core.work import SERVER
from paramserver.monitor.formatting import counted
from paramserver.parallel.call import Call, Workers
from paramserver.parallel.report import Report
from paramserver.parallel.sharing import Sharing
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.parallel.workforce import Workforce
from paramserver.protocol.errors import Error
from paramserver.protocol.tensors import internals
from paramserver.protocol.text import printable
from paramserver.shares import check, fixed_draws, merging, randomness
from paramserver.shares.batch import Batch
from paramserver.shares.check_schedule import CallKind, Checks
from paramserver.shares.compute import Conditions, raised_by_the_target
from paramserver.shares.doubt import Doubt, Raised, raised
from paramserver.shares.held import Held, Unready
from paramserver.shares.joined_outputs import Mismatch, NotFinite, Undecided
from paramserver.shares.options import Options
from paramserver.shares.program import Program
from paramserver.shares.torch_modes import Modes

_FORMS = 4
"""Pickles kept for one target, so that going between training and evaluation makes no new one."""
_KINDS = 32
"""Past this many, the values of arguments no longer make a new kind of call."""
_is_training = operator.attrgetter("training")
_numbers = itertools.count()


class Spreader:
    def __init__(
        self,
        target: Callable[..., Any],
        options: Options,
        workforce: Workforce | None,
        report: Report,
        lock: threading.RLock,
    ) -> None:
        self._lock = lock
        self._target, self._options, self._workforce, self._report = target, options, workforce, report
        self._number = next(_numbers)
        self._forms: list[Held] = []
        self._sent: Held | None = None
        self.why_alone = ""
        """For the latest call, if no worker computed any of it."""
        self._kinds: dict[Hashable, CallKind] = {}
        self._calls: weakref.WeakSet[Call] = weakref.WeakSet()
        self._sharings: dict[CallKind, Sharing] = {}
        if workforce:
            weakref.finalize(self, workforce.forget, self._number).atexit = False

    def spread(self, batch: Batch, stopwatch: Stopwatch | None) -> tuple[Any, int]:
        """The output, and the number of samples that workers computed. With no worker, there is no `stopwatch`."""
        _refuse_transforms()
        if batch.size < 2:
            raise Unready("the batch had fewer than two samples")
        roots = {self._report.name: self._target} | {
            f"{type(m).__name__} {n}": m for n, m in enumerate(batch.modules())
        }
        # A kind that keeps falling back must not pay for a look at the whole target.
        held = None if self._forms else self._current(roots, batch)
        kind = self._kind(batch, latest := self._forms[0])
        if doubt := kind.paused():
            raise Doubt(*doubt.args)
        # Nor must a call that no worker could take.
        if stopwatch and (why := self._sharing(kind).begin(batch, stopwatch)) and not self._over(batch):
            raise Unready(why)
        held = held or self._current(roots, batch)
        if held is not latest:
            kind = self._kind(batch, held)
        checks = kind.checks(held.signature)
        try:
            result = self._attempt(held, batch, kind, checks, stopwatch)
        except (Unready, NotFinite, Error):
            raise
        except Doubt as found:
            doubt = found
        except Exception as error:
            if not raised_by_the_target(error):
                raise
            cause = f"a share of the batch raised {printable(raised(error), 200)}"
            doubt = Raised(cause, "Make it work for any number of samples, and check `dim`.")
        else:
            kind.succeeded()
            checks.spread_since_pass += 1
            return result
        if isinstance(doubt, Mismatch) and checks.verdict:
            late = f"{counted(checks.spread_since_pass, 'call')} had been spread since the check last passed."
            doubt = Mismatch(doubt.cause, f"{late} {doubt.remedy}")
        kind.failed(doubt, for_good=isinstance(doubt, Mismatch))
        raise doubt

    def _current(self, roots: dict[str, Any], batch: Batch) -> Held:
        held = next((each for each in self._forms if each.is_current(roots)), None) or Held(
            roots, batch.device, self._lock
        )
        others = [each for each in self._forms if each is not held and each.has_the_tensors_of(held)]
        self._forms = [held, *others[: _FORMS - 1]]
        return held

    def _kind(self, batch: Batch, held: Held) -> CallKind:
        training = bytes(map(_is_training, held.state.modules))
        modes = (Modes.now(held.device), training, min(batch.size, 4))
        key = (batch.kind(values=True), *modes)
        if key not in self._kinds and len(self._kinds) >= _KINDS:
            key = (batch.kind(values=False), *modes)
        return self._kinds.get(key) or self._kinds.setdefault(key, CallKind())

    def _sharing(self, kind: CallKind) -> Sharing:
        assert self._workforce
        return self._sharings.get(kind) or self._sharings.setdefault(kind, Sharing(self._workforce, self._number))

    def _over(self, batch: Batch) -> bool:
        return batch.size > (self._options.max_share or batch.size)

    def _attempt(
        self, held: Held, batch: Batch, kind: CallKind, checks: Checks, stopwatch: Stopwatch | None
    ) -> tuple[Any, int]:
        options, over = self._options, self._over(batch)
        held.refuse_what_cannot_be_shared()
        normalizes = any(map(fixed_draws.uses_batch_statistics, held.norms))
        plan = partial(self._plan, held, batch, kind, checks, stopwatch, 2 if normalizes else kind.least)
        # Nothing is sent before a first check. Later ones are only for the calls that are cut.
        surely = checks.verdict is None or over or bool(self._workforce and self._workforce.even)
        shares, workers = plan(checked=surely and self._check_if_due(held, batch, checks, stopwatch))
        if len(shares) > 1 and not surely and self._check_if_due(held, batch, checks, stopwatch):
            shares, workers = plan(checked=True)
        if len(shares) == 1 and not over:
            raise Unready(self.why_alone)
        if normalizes:
            self._report.batch_norm()
        assert checks.verdict is not None
        conditions = self._conditions(held, batch, checks)
        call = Call(held, batch, conditions, checks.verdict, shares, options, self._report)
        try:
            return self._forward(call, workers, over)
        except Undecided:
            with _aside(stopwatch, self._workforce, "check"):
                self._check_all(held, batch, call.sizes, checks, conditions, over)
        except Exception:
            # `squeeze` drops the batch's dimension from a share of one sample.
            if 1 not in call.sizes or kind.least == 2:
                raise
            kind.least = 2
            return self._attempt(held, batch, kind, checks, stopwatch)
        call = Call(held, batch, conditions, checks.verdict, shares, options, self._report)
        return self._forward(call, workers, over)

    def _conditions(self, held: Held, batch: Batch, checks: Checks) -> Conditions:
        verdict, modes = checks.verdict, Modes.now(held.device)
        assert verdict is not None
        if verdict.made_differentiable:
            batch.require_gradients(batch.piece([0], held.state.names), verdict.made_differentiable)
        if verdict.reentrant and any(map(internals.has_gradient_hooks, held.tensors)):
            cause = "a parameter has a hook, and reentrant checkpointing would give it each share's gradient apart"
            raise Doubt(cause, "Checkpoint with use_reentrant=False.")
        seeds = randomness.seeds(held.machine.generators, held.unnamed_generators - verdict.drawn)
        return Conditions(modes, seeds, self._options.keep if modes.gradients else None, verdict.scalars)

    def _plan(
        self,
        held: Held,
        batch: Batch,
        kind: CallKind,
        checks: Checks,
        stopwatch: Stopwatch | None,
        least: int,
        *,
        checked: bool,
    ) -> tuple[Shares, Workers | None]:
        """A worker's first answer is compared for each kind of call, and again at a check if the code has changed."""
        alone = {SERVER: batch.size}
        if not (self._workforce and stopwatch) or batch.size < 2 * least:
            self.why_alone = "the batch was too small to cut" if stopwatch else "there was no worker"
            return alone, None
        sharing = self._sharing(kind)
        answers = sharing.first_answers(checks)
        try:
            with stopwatch.paused():
                program = self._program(held, again=checked)
                if checked:
                    answers.ask_again_if_changed(program)
                peers = self._workforce.loaded(program)
                if untried := answers.untried(peers):
                    with self._workforce.trace.span("first answer"):
                        samples = check.few_samples(batch.size, self._options.max_share, checks.chance)[-1]
                        conditions = self._conditions(held, batch, checks)
                        answers.ask(untried, program, held, batch.piece(samples, held.state.names), conditions)
                peers = answers.passed(peers)
        except Doubt as doubt:
            if not self._over(batch) or self._options.strict:
                raise
            self._report.warn(doubt)
            self.why_alone = doubt.cause
            return alone, None
        shares, self.why_alone = sharing.plan(program, batch, least, peers, stopwatch)
        return shares, Workers(self._workforce, program, stopwatch)

    def _forward(self, call: Call, workers: Workers | None, over: bool) -> tuple[Any, int]:
        self._calls.add(call)
        try:
            return call.forward(workers, finite=not over or workers is not None), call.by_workers
        except NotFinite:
            if not over:
                raise
        # It is too large to compute whole, so the server computes it again in pieces.
        return call.without_workers().forward(None, finite=False), 0

    def _check_if_due(self, held: Held, batch: Batch, checks: Checks, stopwatch: Stopwatch | None) -> bool:
        if not checks.due(held.tensors):
            return False
        modes, began = Modes.now(held.device), time.perf_counter()
        conditions = Conditions(modes, (), self._options.keep if modes.gradients else None, scalars=True)
        with _aside(stopwatch, self._workforce, "check"):
            if checks.large_one_due():
                self._check_many(held, batch, conditions)
            self._check_a_few(held, batch, checks, conditions)
        if self._workforce and stopwatch and stopwatch.planned:
            planner, plan = stopwatch.planned
            self._workforce.note(partial(planner.charge, plan.workers, time.perf_counter() - began))
        return True

    def _check_a_few(self, held: Held, batch: Batch, checks: Checks, conditions: Conditions) -> None:
        most = self._options.max_share
        for attempts_left in reversed(range(4)):
            try:
                self._check(held, batch, check.few_samples(batch.size, most, checks.chance), checks, conditions)
                return
            except NotFinite:
                # These few may have had every label ignored.
                if not attempts_left and checks.verdict is None:
                    raise

    def _check_many(self, held: Held, batch: Batch, conditions: Conditions) -> None:
        """A few samples never fill a limit, such as an expert's capacity. Without gradients it takes little memory."""
        size = min(batch.size, self._options.max_share or batch.size)
        if size <= check.FEW:
            return
        groups = [list(range(size // 3)), list(range(size // 3, size))]
        conditions = conditions._replace(modes=conditions.modes._replace(gradients=False))
        try:
            check.check(held, batch, groups, conditions, self._options)
        except Mismatch:
            raise
        except Exception as error:
            # It may need gradients, as a target that takes a derivative does. The usual check finds any other fault.
            if not (isinstance(error, Doubt) or raised_by_the_target(error)):
                raise

    def _check_all(
        self, held: Held, batch: Batch, sizes: Sequence[int], checks: Checks, conditions: Conditions, over: bool
    ) -> None:
        ends = list(itertools.accumulate(sizes))
        groups = [list(range(end - size, end)) for end, size in zip(ends, sizes, strict=True)]
        if over:
            conditions = conditions._replace(modes=conditions.modes._replace(gradients=False))
        self._check(held, batch, groups, checks, conditions)

    def _check(self, held: Held, batch: Batch, groups: list[list[int]], checks: Checks, conditions: Conditions) -> None:
        verdict = check.check(held, batch, groups, conditions, self._options)
        verdict.buffers = merging.statistics(held.machine) | verdict.buffers
        checks.passed(checks.verdict.narrowed(verdict) if checks.verdict else verdict, held.tensors)

    def _program(self, held: Held, *, again: bool) -> Program:
        idle = not any(call.holds_activations for call in self._calls)
        replaced = self._sent.keys if idle and self._sent and self._sent not in self._forms else None
        program = held.program(self._number, self._report.name, replaced, again=again)
        if held is not self._sent:
            self._report.before_sending(held, program)
        self._sent = held
        return program


@contextlib.contextmanager
def _aside(stopwatch: Stopwatch | None, workforce: Workforce | None, name: str) -> Iterator[None]:
    """It shows in the trace, and must not make its call look slow."""
    with contextlib.ExitStack() as stack:
        if stopwatch and workforce:
            stack.enter_context(stopwatch.paused())
            stack.enter_context(workforce.trace.span(name))
        yield


def _refuse_transforms() -> None:
    if internals.under_transform():
        raise Doubt("it is called under torch.func or forward-mode differentiation", "Move that inside the target.")
    if internals.is_tracing() or getattr(torch.compiler, "is_exporting", bool)():
        raise Unready("it was being traced")
    if internals.under_saved_tensor_hooks() or internals.in_autograd_function():
        cause = "it is called under checkpointing, saved-tensor hooks or an autograd Function"
        raise Doubt(cause, "Move that inside the target, or use `max_share`.")
