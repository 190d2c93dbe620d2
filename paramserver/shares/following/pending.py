"""Values that need the whole batch, and are not worked out until something needs them.

A reduction over the batch leaves each share with a few summaries, such as its own sum. What the target then computes
from such values alone, as it does with a loss, is written down as well as run. If it only reaches an output, the server
works it out from every share's summaries afterwards, and no share ever waits.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paramserver.shares.following.torch_calls import tensors_in
from paramserver.shares.torch_modes import Modes

_order = itertools.count()


class DeferredOperation:
    def __init__(
        self,
        compute: Callable[[Any], Any],
        *,
        summaries: Sequence[Tensor] = (),
        operands: Sequence["Pending | Tensor"] = (),
        linear: bool = False,
    ) -> None:
        """`compute` takes a list of the operands' values, or for each summary a list of every share's."""
        self.compute, self.summaries, self.operands = compute, summaries, operands
        self.linear = linear
        """The shares' own results add up to the whole batch's."""
        device = next((each.device for each in (*summaries, *operands) if isinstance(each, Tensor)), None)
        self.device: torch.device = device or next(each.step.device for each in operands if isinstance(each, Pending))
        self.order, self.modes = next(_order), Modes.now(self.device)
        self.known: dict[int, Tensor] = {}
        """Those of its results that have been exchanged."""


class Pending(NamedTuple):
    """The tag of a tensor that holds only what this share alone would give."""

    step: DeferredOperation
    place: int = 0


class _Line(NamedTuple):
    compute: Callable[[Any], Any]
    modes: Modes
    device: torch.device
    summaries: range
    operands: list[Any]


class Formula:
    """How some pending values follow from the shares' summaries. It holds none of this share's graph."""

    def __init__(self, wanted: Sequence[Pending], summaries: list[Tensor], constants: list[Tensor]) -> None:
        """Fills the two lists. Constants are the same in every share, and need a gradient."""
        steps: dict[DeferredOperation, int] = {}
        queue = list(wanted)
        while queue:
            step, place = queue.pop()
            if place not in step.known and step not in steps:
                steps[step] = 0
                queue += [each for each in step.operands if isinstance(each, Pending)]
        steps = {step: line for line, step in enumerate(sorted(steps, key=lambda step: step.order))}

        def source(operand: Pending | Tensor) -> Any:
            if isinstance(operand, Pending):
                if operand.place not in operand.step.known:
                    return steps[operand.step], operand.place
                operand = operand.step.known[operand.place]
            if not operand.requires_grad:
                return operand
            constants.append(operand)
            return len(constants) - 1

        self._lines: list[_Line] = []
        for step in steps:
            own = range(len(summaries), len(summaries) + len(step.summaries))
            self._lines.append(_Line(step.compute, step.modes, step.device, own, list(map(source, step.operands))))
            summaries += step.summaries
        self._wanted = list(map(source, wanted))

    def evaluate(self, shares: Sequence[Sequence[Tensor]], constants: Sequence[Tensor]) -> list[Tensor]:
        results: list[list[Tensor]] = []

        def value(source: Any) -> Tensor:
            if isinstance(source, tuple):
                return results[source[0]][source[1]]
            found: Tensor = constants[source] if isinstance(source, int) else source
            return found

        for line in self._lines:
            with line.modes.applied(line.device):
                given = [[share[at].to(line.device) for share in shares] for at in line.summaries]
                results.append(list(tensors_in(line.compute(given or list(map(value, line.operands))))))
        return list(map(value, self._wanted))
