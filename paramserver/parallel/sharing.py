"""One kind of call of one target, as the script shares it out: what it tells the planner, and why a call stays."""

import torch

from paramserver.core.planner import Demand, Plan, Planner
from paramserver.core.splitting import Shares
from paramserver.core.work import SERVER
from paramserver.parallel.first_answers import FirstAnswers
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.parallel.workforce import NO_GAIN, NOT_READY, Workforce
from paramserver.server.peer import Peer
from paramserver.shares.batch import Batch
from paramserver.shares.check_schedule import Checks
from paramserver.shares.program import Program
from paramserver.shares.verdict import Verdict

_FORWARD_ONLY = 4
"""Calls with gradients on and no backward, after which none is expected."""

_RECENT_CALLS = 24


class Sharing:
    def __init__(self, workforce: Workforce, target: int) -> None:
        self._workforce, self._target = workforce, target
        self._planners = [Planner(phases, server=True) for phases in (1, 2)]
        self._first_answers: dict[Checks, FirstAnswers] = {}
        self._calls = self._steps = 0
        self._goes_backward = False
        self._often = 1.0

    def first_answers(self, checks: Checks) -> FirstAnswers:
        if checks not in self._first_answers:
            self._first_answers[checks] = FirstAnswers(self._workforce, checks.verdict)
        return self._first_answers[checks]

    def begin(self, batch: Batch, stopwatch: Stopwatch) -> str | None:
        """Quick, and for every call. Returns the reason if it cannot be spread, whatever the target is like now."""
        steps, self._calls = self._workforce.accounting.steps, self._calls + 1
        # In a script whose optimizers take no steps, weights may change at any time.
        self._often += ((not steps or steps != self._steps) - self._often) / min(self._calls, _RECENT_CALLS)
        self._steps, planner = steps, self._planner()
        stopwatch.on_backward = self._went_backward
        if why := self._workforce.why_nobody(self._target, planner):
            stopwatch.plan(planner, Plan(self._demand(batch, 1), {SERVER: batch.size}))
        return why

    @property
    def is_new(self) -> bool:
        """Its calls are still likely to be timed on the server alone."""
        return self._calls <= _FORWARD_ONLY and not self._workforce.even

    def _went_backward(self) -> None:
        self._goes_backward = True
        self._workforce.accumulation.went_backward(self._target)

    def _planner(self) -> Planner:
        return self._planners[torch.is_grad_enabled() and (self._goes_backward or self._calls <= _FORWARD_ONLY)]

    def _demand(self, batch: Batch, least: int) -> Demand:
        demand = Demand(batch.size, least, batch.sample_size(), self._often)
        return self._workforce.demand(self._target, demand) if self._planner().phases > 1 else demand

    def plan(
        self,
        program: Program,
        batch: Batch,
        verdict: Verdict,
        peers: list[Peer],
        stopwatch: Stopwatch,
        *,
        in_pieces: bool,
    ) -> tuple[Shares, str]:
        """With what to say if no worker computes any of it."""
        planner, trains = self._planner(), torch.is_grad_enabled() and bool(program.differentiable)
        demand = self._demand(batch, verdict.least)._replace(in_pieces=in_pieces, indivisible=verdict.indivisible)
        plan = self._workforce.plan(planner, program, demand, peers, trains=trains)
        stopwatch.plan(planner, plan)
        if plan.workers:
            return plan.shares, "the workers were late, and the server took their shares over"
        if plan.timing_alone:
            return plan.shares, "the server was being timed without workers"
        if plan.ahead:
            return plan.shares, "the workers' weights were on their way"
        if plan.probes:
            return plan.shares, "a worker's link was being measured"
        return plan.shares, self._workforce.why_nobody(self._target, planner) or (
            NO_GAIN if plan.offered else NOT_READY
        )
