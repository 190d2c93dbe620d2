"""Decides whether a call can be computed in shares, and has it computed. Any Doubt leaves everything as it was."""

import contextlib
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from paramserver.monitor.formatting import counted
from paramserver.parallel import trial
from paramserver.parallel.call import Call, Workers
from paramserver.parallel.engine import Engine, Plan
from paramserver.parallel.report import Report
from paramserver.protocol.errors import Error
from paramserver.protocol.text import printable
from paramserver.shares import check, fixed_draws, merging, randomness
from paramserver.shares.batch import Batch
from paramserver.shares.check_schedule import CallKind, Checks
from paramserver.shares.compute import Conditions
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
        self, target: Callable[..., Any], options: Options, engine: Engine | None, report: Report, lock: threading.RLock
    ) -> None:
        self._lock = lock
        self._target, self._options, self._engine, self._report = target, options, engine, report
        self._number = next(_numbers)
        self._forms: list[Held] = []
        self._sent: Held | None = None
        self.why_alone = ""
        """For the latest call, if no worker computed any of it."""
        self._kinds: dict[Hashable, CallKind] = {}
        self._calls: weakref.WeakSet[Call] = weakref.WeakSet()
        if engine:
            weakref.finalize(self, engine.forget, self._number).atexit = False

    def spread(self, batch: Batch, *, with_workers: bool) -> tuple[Any, int]:
        """The output, and the number of samples that workers computed."""
        _refuse_transforms()
        if batch.size < 2:
            raise Unready("the batch had fewer than two samples")
        roots = {self._report.name: self._target} | {
            f"{type(m).__name__} {n}": m for n, m in enumerate(batch.modules())
        }
        # A kind that keeps falling back must not pay for a look at the whole target.
        held = None if self._forms else self._current(roots, batch)
        if doubt := self._kind(batch, self._forms[0]).paused():
            raise Doubt(*doubt.args)
        held = held or self._current(roots, batch)
        kind = self._kind(batch, held)
        checks = kind.checks(held.signature)
        try:
            result = self._attempt(held, batch, kind, checks, with_workers)
        except (Unready, NotFinite, Error):
            raise
        except Doubt as found:
            doubt = found
        except Exception as error:
            if not _in_the_target(error):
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
        return self._kinds.get(key) or self._kinds.setdefault(key, CallKind(len(self._kinds)))

    def _attempt(self, held: Held, batch: Batch, kind: CallKind, checks: Checks, with_workers: bool) -> tuple[Any, int]:
        options = self._options
        held.refuse_what_cannot_be_shared()
        modes = Modes.now(held.device)
        keep = options.keep if modes.gradients else None
        conditions = Conditions(modes, (), keep, scalars=True)
        if checked := checks.due(held.tensors):
            if checks.large_one_due():
                self._check_many(held, batch, conditions)
            self._check_a_few(held, batch, checks, conditions)
        assert checks.verdict is not None
        if checks.verdict.made_differentiable:
            batch.require_gradients(batch.piece([0], held.state.names), checks.verdict.made_differentiable)
        if checks.verdict.reentrant and any(t._backward_hooks or t._post_accumulate_grad_hooks for t in held.tensors):
            cause = "a parameter has a hook, and reentrant checkpointing would give it each share's gradient apart"
            raise Doubt(cause, "Checkpoint with use_reentrant=False.")
        seeds = randomness.seeds(held.machine.generators, held.unnamed_generators - checks.verdict.drawn)
        conditions = Conditions(modes, seeds, keep, checks.verdict.scalars)
        normalizes = any(map(fixed_draws.uses_batch_statistics, held.norms))
        least = 2 if normalizes else kind.least
        over = options.max_share is not None and batch.size > options.max_share
        workers, plan = None, Plan(batch.size, {}, "there was no worker")
        if self._engine and with_workers and batch.size >= 2 * least:
            try:
                workers = Workers(self._engine, self._program(held, again=checked))
                plan = self._plan(workers, held, batch, kind, checks, conditions, least, checked)
            except Doubt as doubt:
                if not over or options.strict:
                    raise
                self._report.warn(doubt)
                plan = Plan(batch.size, {}, doubt.cause)
        elif with_workers:
            plan = Plan(batch.size, {}, "the batch was too small to cut")
        self.why_alone = plan.why_alone or "no worker answered"
        if not plan.workers and not over:
            raise Unready(self.why_alone)
        if normalizes:
            self._report.batch_norm()
        call = Call(held, batch, conditions, checks.verdict, plan, options, self._report)
        try:
            return self._forward(call, workers, over)
        except Undecided:
            self._check_all(held, batch, call.sizes, checks, conditions, over)
        except Exception:
            # `squeeze` drops the batch's dimension from a share of one sample.
            if 1 not in call.sizes or kind.least == 2:
                raise
            kind.least = 2
            return self._attempt(held, batch, kind, checks, with_workers)
        if workers:
            plan = workers.engine.plan(workers.program, kind.number, batch.size, least)
        return self._forward(Call(held, batch, conditions, checks.verdict, plan, options, self._report), workers, over)

    def _forward(self, call: Call, workers: Workers | None, over: bool) -> tuple[Any, int]:
        self._calls.add(call)
        try:
            return call.forward(workers, finite=not over or workers is not None), call.by_workers
        except NotFinite:
            if not over:
                raise
        # It is too large to compute whole, so the server computes it again in pieces.
        return call.without_workers().forward(None, finite=False), 0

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
            with self._untimed():
                check.check(held, batch, groups, conditions, self._options)
        except Mismatch:
            raise
        except Exception as error:
            # It may need gradients, as a target that takes a derivative does. The usual check finds any other fault.
            if not (isinstance(error, Doubt) or _in_the_target(error)):
                raise

    def _untimed(self) -> contextlib.AbstractContextManager[None]:
        return self._engine.untimed() if self._engine else contextlib.nullcontext()

    def _check_all(
        self, held: Held, batch: Batch, sizes: Sequence[int], checks: Checks, conditions: Conditions, over: bool
    ) -> None:
        ends = list(itertools.accumulate(sizes))
        groups = [list(range(end - size, end)) for end, size in zip(ends, sizes, strict=True)]
        if over:
            conditions = conditions._replace(modes=conditions.modes._replace(gradients=False))
        self._check(held, batch, groups, checks, conditions)

    def _check(self, held: Held, batch: Batch, groups: list[list[int]], checks: Checks, conditions: Conditions) -> None:
        with self._untimed():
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

    def _plan(
        self,
        workers: Workers,
        held: Held,
        batch: Batch,
        kind: CallKind,
        checks: Checks,
        conditions: Conditions,
        least: int,
        checked: bool,
    ) -> Plan:
        """Each worker is tried on each kind of call, and again at a check if the target's code has changed."""
        engine, program = workers
        if checked and checks.tried_code != program.code:
            checks.tried, checks.tried_code = set(), program.code
        late: set[int] = set()
        untried = new = engine.untried(program)
        while True:
            if untried:
                samples = check.few_samples(batch.size, self._options.max_share, checks.chance)[-1]
                piece = batch.piece(samples, held.state.names)
                with engine.untimed():
                    faults = trial.run(engine, program, untried, held, piece, conditions)
                late |= set(untried) - faults.keys()
                for worker, fault in faults.items():
                    checks.tried.add(worker)
                    if fault:
                        engine.set_aside(worker, program, fault)
                    elif worker in new:
                        engine.approve(worker, program)
            plan = engine.plan(program, kind.number, batch.size, least)
            if late & plan.workers.keys():
                return Plan(batch.size, {}, "a worker had not answered its trial")
            if not (untried := [worker for worker in plan.workers if worker not in checks.tried]):
                return plan


def _in_the_target(error: Exception) -> bool:
    """Whether the script's code raised it, or torch on its behalf. A fault of ours is not hidden by a fallback."""
    trace = error.__traceback__
    while trace:
        frame = trace.tb_frame
        if frame.f_globals.get("__name__", "").endswith("shares.compute") and frame.f_code.co_name in (
            "_run",
            "backward",
        ):
            return True
        trace = trace.tb_next
    return False


def _refuse_transforms() -> None:
    if torch._C._functorch.peek_interpreter_stack() is not None or torch.autograd.forward_ad._current_level >= 0:
        raise Doubt("it is called under torch.func or forward-mode differentiation", "Move that inside the target.")
    if torch._C._get_tracing_state() or getattr(torch.compiler, "is_exporting", bool)():
        raise Unready("it was being traced")
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)(True)
    if hooks or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        cause = "it is called under checkpointing, saved-tensor hooks or an autograd Function"
        raise Doubt(cause, "Move that inside the target, or use `max_share`.")
