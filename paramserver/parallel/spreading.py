"""Decides whether a call can be computed in shares, and has it computed. Any Doubt leaves everything as it was."""

import contextlib
import itertools
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from paramserver.core.splitting import Shares
from paramserver.core.work import SERVER
from paramserver.monitor.formatting import counted
from paramserver.parallel import forms
from paramserver.parallel.backward import EDITED, Workers
from paramserver.parallel.call import Call, piece_sizes
from paramserver.parallel.forms import Forms
from paramserver.parallel.meeting import Interrupted
from paramserver.parallel.reads import Reads
from paramserver.parallel.report import Report
from paramserver.parallel.sharing import Sharing
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.parallel.workforce import NO_WORKER, Workforce
from paramserver.protocol.errors import Error
from paramserver.protocol.tensors import devices, internals
from paramserver.protocol.text import printable
from paramserver.shares import check, intermediates, randomness
from paramserver.shares.batch import Batch
from paramserver.shares.check_schedule import CallKind, Checks
from paramserver.shares.compute import Conditions, raised_by_the_target
from paramserver.shares.doubt import Doubt, Feasible, Mismatch, New, NotFinite, Raised, SetUp, TooSmall, Unready, raised
from paramserver.shares.following.exchange import PIECES
from paramserver.shares.held import Held
from paramserver.shares.merging import WrongGuess
from paramserver.shares.options import Options
from paramserver.shares.torch_modes import Modes
from paramserver.shares.verdict import FirstChange, NewPath, Verdict

T = TypeVar("T")

TOO_SMALL = "the batch was too small to cut"
_TRIES = 3
"""Of one call. A branch that goes another way may open a new path, and that another."""


class Attempt(NamedTuple):
    """One call, with what is known of calls like it."""

    batch: Batch
    kind: CallKind
    checks: Checks
    reads: Reads
    stopwatch: Stopwatch | None


class Spreader:
    def __init__(self, target: Forms, options: Options, workforce: Workforce | None, report: Report) -> None:
        self._forms, self._options, self._workforce, self._report = target, options, workforce, report
        self.why_alone = ""
        """For the latest call, if no worker computed any of it."""
        self._kinds: dict[Hashable, CallKind] = {}
        self._sharings: dict[CallKind, Sharing] = {}
        self._reads: dict[CallKind, Reads] = {}

    def spread(self, batch: Batch, stopwatch: Stopwatch | None) -> tuple[Any, int]:
        """The output, and the number of samples that workers computed. With no worker, there is no `stopwatch`."""
        return self._attempted(batch, stopwatch, self._in_shares)

    def _attempted(self, batch: Batch, stopwatch: Stopwatch | None, work: Callable[[Held, Attempt], T]) -> T:
        """It notes how `work` fares, and tries it again without an output that is in doubt."""
        forms.refuse_transforms()
        if batch.size < 2:
            raise TooSmall("the batch had fewer than two samples")
        # A kind that keeps falling back must not pay for a look at the whole target.
        held = None if self._forms.latest else self._forms.current(batch)
        kind = self._kind(batch, latest := self._forms.latest or self._forms.current(batch))
        if doubt := kind.paused():
            raise doubt.bare()
        why = stopwatch and self._sharing(kind).begin(batch, stopwatch)
        if stopwatch and self._sharing(kind).is_new:
            _watch_weights(latest, kind.checks(batch.size).verdict, stopwatch)
        # Nor must a call that no worker could take.
        if why and not self._over(batch):
            raise Unready(why)
        held = held or self._forms.current(batch)
        if held is not latest:
            kind = self._kind(batch, held)
        reads = self._reads.get(kind) or self._reads.setdefault(kind, Reads(kind.forget_checks))
        reads.bound()
        while True:
            checks = kind.checks(batch.size)
            try:
                with _blaming_shares():
                    result = work(held, Attempt(batch, kind, checks, reads, stopwatch))
            except (Unready, NotFinite, Error):
                raise
            except Doubt as found:
                if not reads.leaves_out(doubt := found):
                    break
            else:
                kind.succeeded()
                checks.spread_since_pass += 1
                return result
        if isinstance(doubt, Mismatch) and checks.spread_since_pass:
            late = f"{counted(checks.spread_since_pass, 'call')} had been spread since the check last passed."
            doubt = Mismatch(doubt.cause, f"{late} {doubt.remedy}")
        if isinstance(doubt, SetUp) and not kind.has_set_up and not self._over(batch):
            kind.has_set_up = True
            raise Unready(doubt.cause)
        # With no way to compute it whole, each call has to be tried.
        if not self._over(batch):
            kind.failed(doubt, for_good=isinstance(doubt, Mismatch))
        raise doubt

    def _kind(self, batch: Batch, held: Held) -> CallKind:
        key = forms.kind_of(batch, held), min(batch.size, 4)
        return self._kinds.get(key) or self._kinds.setdefault(key, CallKind())

    def _sharing(self, kind: CallKind) -> Sharing:
        assert self._workforce
        return self._sharings.get(kind) or self._sharings.setdefault(kind, Sharing(self._workforce, self._forms.number))

    def _over(self, batch: Batch) -> bool:
        return batch.size > (self._options.max_share or batch.size)

    def _in_shares(self, held: Held, attempt: Attempt) -> tuple[Any, int]:
        batch, checks = attempt.batch, attempt.checks
        over, verdict = self._over(batch), checks.verdict
        held.refuse_what_cannot_be_shared()
        if verdict.changed_before_backward:
            raise Doubt(
                "its weights change between a call and its backward, so that nobody could take over from a lost worker",
                Feasible("Call backward first."),
            )
        if verdict.edited_before_backward and not over:
            raise Doubt(EDITED, Feasible("Make that change before the call, or after backward."))
        # Otherwise nothing is checked until a worker is ready, so that the first calls are plain ones.
        surely = over or bool(self._workforce and self._workforce.even)
        if checked := surely and checks.due(batch.size):
            held = self._check(held, attempt)
        shares, workers = self._plan(held, attempt, checked=checked)
        if len(shares) > 1 and not surely and checks.due(batch.size):
            held, checked = self._check(held, attempt), True
            shares, workers = self._plan(held, attempt, checked=True)
        for tries_left in reversed(range(_TRIES)):
            if len(shares) == 1 and not over:
                raise (TooSmall if batch.size < 2 * verdict.least else Unready)(self.why_alone)
            try:
                with _blaming_shares():
                    return self._forward(held, attempt, shares, workers)
            except (Unready, NotFinite):
                raise
            except Doubt as doubt:
                if doubt.output and attempt.reads.could_leave_out(doubt):
                    raise
                cause = doubt.cause
                same_shares = (held, verdict.least) if isinstance(doubt, FirstChange) else None
                if isinstance(doubt, WrongGuess):
                    verdict.varies(doubt.site)
                elif isinstance(doubt, NewPath) and not doubt.of_the_batch and (checked or cause in checks.explored):
                    verdict.seen.update(doubt.sites)
                elif not tries_left or (cause in checks.explored and (checked or not isinstance(doubt, New))):
                    raise
                else:
                    checks.explored.add(cause)
                    checked = False
            # The call itself shows what a few samples did not.
            if not checked:
                held, checked = self._check(held, attempt, every_piece=True), True
            if same_shares != (held, verdict.least):
                shares, workers = self._plan(held, attempt, checked=False)
        raise Doubt(cause)

    def _forward(self, held: Held, attempt: Attempt, shares: Shares, workers: Workers | None) -> tuple[Any, int]:
        batch, verdict = attempt.batch, attempt.checks.verdict
        over, most = self._over(batch), dict.fromkeys(shares, self._options.max_share)
        if workers and not verdict.indivisible:
            limits = workers.workforce.limits(workers.program, shares)
            most |= {worker: min(limit, most[worker] or limit) for worker, limit in limits.items()}
        if over and verdict.normalization:
            raise Doubt(
                f"{verdict.normalization} needs the whole batch's statistics, which pieces cannot exchange",
                Feasible('Pass batch_norm="share", so that each piece uses its own. Or raise max_share.'),
            )
        if over and verdict.exchanges_gradients:
            raise Doubt("its backward needs a reduction over the batch, which pieces cannot exchange", PIECES)
        self._refuse_losing_a_graph(verdict)
        conditions, kept = self._conditions(held, attempt), (attempt.reads, self._forms.copies, self._report)
        if conditions.modes.gradients:
            conditions = conditions._replace(guess=verdict.next_guess())
        call = Call(held, batch, conditions, verdict, shares, most, *kept)
        try:
            return call.forward(workers, finite=not over or len(shares) > 1), call.by_workers
        except (NotFinite, Interrupted):
            if not over:
                raise
        # It is too large to compute whole, so the server computes it again in pieces.
        call = Call(held, batch, conditions, verdict, {SERVER: batch.size}, most, *kept)
        return call.forward(None, finite=False), 0

    def _refuse_losing_a_graph(self, verdict: Verdict) -> None:
        if self._options.keeps_graph:
            intermediates.refuse(verdict.sources)

    def _conditions(self, held: Held, attempt: Attempt) -> Conditions:
        batch, verdict = attempt.batch, attempt.checks.verdict
        if verdict.made_differentiable:
            batch.require_gradients(batch.piece([0], held.state.names), verdict.made_differentiable)
        if verdict.reentrant and any(map(internals.gradient_hooks, held.tensors)):
            cause = "a parameter has a hook, and reentrant checkpointing would give it each share's gradient apart"
            raise Doubt(cause, Feasible("Checkpoint with use_reentrant=False."))
        modes, options = Modes.now(held.device), self._options
        return Conditions(
            modes,
            batch.size,
            attempt.reads.expected(held, options.keep),
            options.own_statistics,
            randomness.states(held.machine.generators, verdict.drawn),
            verdict.environment(),
            verdict.knowledge,
            fills_caches=self._over(batch),
        )

    def _plan(self, held: Held, attempt: Attempt, *, checked: bool) -> tuple[Shares, Workers | None]:
        """A worker's first answer is compared for each kind of call, and again at a check if the code has changed."""
        batch, kind, checks, _, stopwatch = attempt
        alone, verdict = {SERVER: batch.size}, checks.verdict
        if not (self._workforce and stopwatch) or batch.size < 2 * verdict.least:
            self.why_alone = TOO_SMALL if stopwatch else NO_WORKER
            return alone, None
        sharing = self._sharing(kind)
        answers = sharing.first_answers(checks)
        try:
            with stopwatch.paused():
                program = self._forms.program(held)
                if checked:
                    answers.ask_again_if_changed(program)
                peers = self._workforce.loaded(program)
            if peers and not checks.passed:
                checks.due(batch.size)
                held = self._check(held, attempt)
                return self._plan(held, attempt, checked=True)
            with stopwatch.paused():
                if untried := answers.untried(peers):
                    with self._workforce.trace.span("first answer"):
                        samples = sorted(checks.chance.sample(range(batch.size), min(2, batch.size)))
                        conditions = self._conditions(held, attempt)
                        answers.ask(untried, program, held, batch.piece(samples, held.state.names), conditions)
                peers = answers.passed(peers)
        except Doubt as doubt:
            if not self._over(batch) or self._options.strict:
                raise
            self._report.warn(doubt)
            self.why_alone = doubt.cause
            return alone, None
        # Small pieces would make poor statistics of their own, and a gradient's graph is cut on one thread only.
        options, needs_gradients = self._options, batch.has_tensors_that_need_gradients
        in_pieces = not (verdict.exchanged or options.max_share or options.own_statistics or needs_gradients)
        shares, self.why_alone = sharing.plan(program, batch, verdict, peers, stopwatch, in_pieces=in_pieces)
        return shares, Workers(self._workforce, program, stopwatch)

    def _check(self, held: Held, attempt: Attempt, *, every_piece: bool = False) -> Held:
        """Returns the target as it is afterwards, since under `max_share` the check may have filled a cache."""
        batch, _, checks, _, stopwatch = attempt
        sizes, began = piece_sizes(batch.size, self._options.max_share, 2), time.perf_counter()
        groups = [range(end - size, end) for end, size in zip(itertools.accumulate(sizes), sizes, strict=True)]
        groups = groups if every_piece else groups[:1]
        conditions, was_passed, checks.passed = self._conditions(held, attempt), checks.passed, False
        try:
            with _aside(stopwatch, self._workforce, "check"), devices.full_precision(held.device):
                check.check(held, batch, groups, conditions, checks.verdict, checks.chance)
        except NotFinite:
            if not (was_passed or self._over(batch)):
                raise
        checks.has_passed()
        if self._workforce and stopwatch and stopwatch.planned:
            planner, plan = stopwatch.planned
            self._workforce.note(partial(planner.charge, plan.workers, time.perf_counter() - began))
        return self._forms.current(batch) if self._over(batch) else held


def _watch_weights(held: Held, verdict: Verdict, stopwatch: Stopwatch) -> None:
    """The first calls are plain. If they show it, no trial is made that the server could not take over."""
    before, then = held.excerpts(), stopwatch.on_backward

    def on_backward() -> None:
        verdict.changed_before_backward |= bool(held.changed_since(before))
        if then:
            then()

    stopwatch.on_backward = on_backward


@contextlib.contextmanager
def _blaming_shares() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Doubt | Error) or not raised_by_the_target(error):
            raise
        cause = f"a share of the batch raised {printable(raised(error), 200)}"
        raise Raised(cause, "Make it work for any number of samples, and check `dim`.") from None


@contextlib.contextmanager
def _aside(stopwatch: Stopwatch | None, workforce: Workforce | None, name: str) -> Iterator[None]:
    """It shows in the trace, and must not make its call look slow."""
    with contextlib.ExitStack() as stack:
        if stopwatch and workforce:
            stack.enter_context(stopwatch.paused())
            stack.enter_context(workforce.trace.span(name))
        yield
