"""Decides whether a call that is not cut can go whole to another machine. Any Doubt leaves everything as it was."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from paramserver.core.dealer import Dealer
from paramserver.core.planner import Demand, Plan
from paramserver.core.work import SERVER
from paramserver.parallel import forms, one_thread
from paramserver.parallel.backward import Workers
from paramserver.parallel.first_answers import FirstAnswers
from paramserver.parallel.forms import Forms
from paramserver.parallel.reads import Reads
from paramserver.parallel.report import Report
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.parallel.whole_call import Example, WholeCall
from paramserver.parallel.workforce import NOT_READY, Workforce
from paramserver.protocol.errors import Error
from paramserver.shares import intermediates, randomness
from paramserver.shares.batch import Batch
from paramserver.shares.check_schedule import CallKind
from paramserver.shares.compute import Conditions, Piece, raised_by_the_target
from paramserver.shares.doubt import Doubt, Mismatch, Unready
from paramserver.shares.held import Held
from paramserver.shares.options import Options
from paramserver.shares.torch_modes import Modes
from paramserver.shares.verdict import Verdict

_NOT_READY = f"{NOT_READY} for whole calls"
_NO_REPLAY = "nobody could take over from a lost worker"

_COMPARED_FROM = 64
"""Calls. Then, and each time that they have doubled, every worker's answer is compared with the server's again."""


@dataclass(eq=False)
class _Kind:
    pauses: CallKind = field(default_factory=CallKind)
    verdict: Verdict = field(default_factory=lambda: Verdict(dtypes={torch.float32}))
    example: Example = field(default_factory=Example)
    reads: Reads = field(default_factory=lambda: Reads(lambda: None))
    answers: FirstAnswers | None = None
    calls: int = 0


def refuse_arguments(piece: Piece) -> None:
    if piece.arguments.iterators:
        raise Mismatch(_NO_REPLAY)
    if any(each.requires_grad for each in piece.inputs):
        raise Mismatch("the script would have to wait for the gradient of an argument")


class Dealing:
    def __init__(self, target: Forms, options: Options, workforce: Workforce, report: Report) -> None:
        self._forms, self._options, self._workforce, self._report = target, options, workforce, report
        self._dealers: dict[Hashable, Dealer] = {}
        self._kinds: dict[Hashable, _Kind] = {}

    def deal(self, batch: Batch, stopwatch: Stopwatch) -> tuple[Any, int] | str:
        """The output, and the number of samples that a worker computed. Or else why not, if gradients accumulate."""
        workforce, number = self._workforce, self._forms.number
        dealer = self._dealers.get(key := batch.kind()) or self._dealers.setdefault(key, Dealer())
        demand = workforce.demand(number, Demand(batch.size, 1, batch.sample_size()))
        plain = Plan(demand, {SERVER: batch.size})
        stopwatch.on_backward = partial(workforce.accumulation.went_backward, number)
        why_not = (workforce.why_nobody(number, dealer) or "") if demand.calls > 1 else ""
        if demand.calls > 1 and not why_not:
            try:
                forms.refuse_transforms()
                one_thread.refuse_another()
                held = self._forms.latest or self._forms.current(batch)
                if paused := self._kind(batch, held).pauses.paused():
                    raise Doubt(*paused.args)
                if result := self._in_turn(self._forms.current(batch), batch, dealer, demand, stopwatch):
                    return result
                why_not = workforce.why_nobody(number, dealer) or _NOT_READY
            except Doubt as doubt:
                why_not = doubt.cause
        stopwatch.plan(dealer, plain)
        return why_not

    @staticmethod
    def is_waiting(why_not: str) -> bool:
        return why_not in (NOT_READY, _NOT_READY)

    def _kind(self, batch: Batch, held: Held) -> _Kind:
        return self._kinds.get(key := forms.kind_of(batch, held)) or self._kinds.setdefault(key, _Kind())

    def _in_turn(
        self, held: Held, batch: Batch, dealer: Dealer, demand: Demand, stopwatch: Stopwatch
    ) -> tuple[Any, int] | None:
        kind = self._kind(batch, held)
        try:
            result = self._attempt(held, batch, kind, dealer, demand, stopwatch)
        except (Unready, Error):
            raise
        except Exception as error:
            if not (isinstance(error, Doubt) or raised_by_the_target(error)):
                raise
            # A plain call will raise the script's own error again, with nothing of ours in its traceback.
            doubt = error if isinstance(error, Doubt) else Doubt("it raised an error")
            kind.pauses.failed(doubt, for_good=isinstance(doubt, Mismatch))
            raise doubt from None
        if result:
            kind.pauses.succeeded()
        return result

    def _attempt(
        self, held: Held, batch: Batch, kind: _Kind, dealer: Dealer, demand: Demand, stopwatch: Stopwatch
    ) -> tuple[Any, int] | None:
        workforce, verdict = self._workforce, kind.verdict
        held.refuse_what_cannot_be_shared()
        piece = batch.piece(range(batch.size), held.state.names)
        if verdict.changed_before_backward or verdict.edited_before_backward:
            raise Mismatch(_NO_REPLAY)
        refuse_arguments(piece)
        if self._options.keeps_graph:
            intermediates.refuse(verdict.sources)
        program = self._forms.program(held)
        if not (peers := workforce.loaded(program)):
            return None
        torchs = [at for at, each in enumerate(held.machine.generators) if isinstance(each, torch.Generator)]
        generators = randomness.states(held.machine.generators, torchs)
        reading, environment = kind.reads.expected(held, self._options.keep), verdict.environment()
        conditions = Conditions(
            Modes.now(held.device), batch.size, reading, False, generators, environment, verdict.knowledge, whole=True
        )
        call = WholeCall(held, piece, verdict, kind.example, kind.reads, self._forms.copies, self._report)
        if not kind.example.is_known:
            stopwatch.plan(dealer, Plan(demand, {SERVER: batch.size}, in_turn=True))
            return call.in_the_scripts_graph(conditions), 0
        kind.calls += 1
        if not kind.answers or (kind.calls >= _COMPARED_FROM and kind.calls.bit_count() == 1):
            kind.answers = FirstAnswers(workforce, verdict)
        if untried := kind.answers.untried(peers):
            with workforce.trace.span("first answer"):
                kind.answers.ask(untried, program, held, piece, conditions)
        plan = workforce.plan(dealer, program, demand, kind.answers.passed(peers), trains=True)
        if not plan.in_turn:
            return None
        stopwatch.plan(dealer, plan)
        conditions = conditions._replace(guess=verdict.next_guess() if plan.workers else None)
        return call.forward(conditions, Workers(workforce, program, stopwatch), dealer, plan)
