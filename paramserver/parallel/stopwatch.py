"""Times one call, forward and backward, whether it is spread or not. What the script does between is left out."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paramserver.core.planner import Plan, Planner
from paramserver.protocol.tensors import devices, internals
from paramserver.shares import trees

_going_backward: list["Stopwatch"] = []
"""Those of the call whose backward began last. The next call's ends it."""


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.planned: tuple[Planner, Plan] | None = None
        self.own: list[float] = []
        """The seconds of the server's share in each phase, if the call is spread."""
        self.taken_over = False
        self.alone = 0.0
        """The seconds that the server would take for all of it, if that is known."""
        self.on_backward: Callable[[], None] | None = None
        self._began: float | None = time.perf_counter()
        self._seconds, self._nodes = 0.0, set[int]()
        self._report: Callable[[Callable[[], None]], None] | None = None

    def plan(self, planner: Planner, plan: Plan) -> None:
        self.planned, self.alone = (planner, plan), plan.alone
        if not plan.workers:
            # A call that stays for good is spared all that came before.
            self._began, self._seconds = devices.now(self._device), 0.0

    def elapsed(self) -> float:
        """In forward."""
        return self._seconds + time.perf_counter() - (self._began or 0.0)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around what happens seldom, such as a check."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self._seconds -= time.perf_counter() - began

    def forward_done(self, output: Any, inputs: Any, report: Callable[[Callable[[], None]], None]) -> None:
        """Backward lasts from the first gradient of an output to that of an input, or else to its very end."""
        if not self.planned or self._began is None:
            return
        self._seconds, self._began, self._report = self._seconds + devices.now(self._device) - self._began, None, report
        nodes = _nodes(output)
        self._nodes = set(map(internals.place_in_graph, nodes))
        if self.planned[0].phases == 1:
            self._finish()
        for node in nodes:
            node.register_prehook(self._backward_begins)
        for node in _nodes(inputs) - nodes if nodes and self.planned else ():
            node.register_prehook(self._backward_ends)

    def _backward_begins(self, _: Any) -> None:
        if on_backward := self.on_backward:
            self.on_backward = None
            on_backward()
        if self.planned and self._began is None:
            beside = [other for other in _going_backward if other._nodes == self._nodes and other.planned]
            for other in [other for other in _going_backward if other not in beside]:
                other._backward_ends()
            self._began, _going_backward[:] = devices.now(self._device), [*beside, self]
            internals.after_backward(self._backward_ends)

    def _backward_ends(self, _: Any = None) -> None:
        if self.planned and self._began is not None:
            self._seconds += devices.now(self._device) - self._began
            self._finish()

    def _finish(self) -> None:
        assert self.planned and self._report
        (planner, plan), self.planned = self.planned, None
        own = self.own[: planner.phases]
        self._report(partial(planner.finished, plan, max(self._seconds, 1e-9), own, taken_over=self.taken_over))


def _nodes(value: Any) -> set[Any]:
    tensors = (each for each in trees.leaves(value, fields=True) if issubclass(type(each), Tensor))
    return {each.grad_fn for each in tensors if each.grad_fn is not None}
