"""When a kind of call is checked, and when one that fell back is tried again."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from paramserver.shares.check import Verdict
from paramserver.shares.doubt import Doubt

_DOUBLING_ENDS = 256
_LATER_GAPS = (256, 768)
_LARGE_EVERY = 4
"""Checks. So calls 1, 16 and 256 are compared at the batch's own size."""
_LONGEST_PAUSE = 256
_SIGNATURES = 16
"""A target that takes more forms than this is checked only by the schedule, or every call of it would be."""
_EXCERPT = 4096


def _is_zero(tensor: Tensor) -> bool:
    """By its first elements. Taking too many tensors for zero costs at most one more check."""
    tensor = tensor.detach()
    while tensor.numel() > _EXCERPT:
        tensor = tensor[0] if tensor.ndim > 1 else tensor[:_EXCERPT]
    return not tensor.any()


@dataclass(eq=False)
class Checks:
    """Of one kind of call, with the target in one form."""

    verdict: Verdict | None = None
    calls: int = 0
    spread_since_pass: int = 0
    chance: random.Random = field(default_factory=lambda: random.Random(0))
    _next: int = 1
    _passes: int = 0
    _zeros: list[int] = field(default_factory=list)

    def due(self, tensors: Sequence[Tensor]) -> bool:
        """Call it once for each call."""
        self.calls += 1
        # What a tensor of zeros multiplied was hidden from the last check, so the schedule begins again.
        if not all(index < len(tensors) and _is_zero(tensors[index]) for index in self._zeros):
            self.calls, self._next = min(self.calls, 2), 1
        return self.calls >= self._next

    def large_one_due(self) -> bool:
        return self._passes % _LARGE_EVERY == 0

    def passed(self, verdict: Verdict, tensors: Sequence[Tensor]) -> None:
        self.verdict, self.spread_since_pass, self._passes = verdict, 0, self._passes + 1
        self._zeros = [index for index, each in enumerate(tensors) if each.is_floating_point() and _is_zero(each)]
        if self.calls >= self._next:
            doubled = 1 << self.calls.bit_length()
            self._next = doubled if doubled <= _DOUBLING_ENDS else self.calls + self.chance.randint(*_LATER_GAPS)


@dataclass(eq=False)
class CallKind:
    """Calls whose arguments have one structure, under the same modes."""

    least: int = 1
    """Samples in a share."""
    _checks: dict[int | None, Checks] = field(default_factory=dict)
    _doubt: Doubt | None = None
    _pause: float = 0
    _failures: int = 0

    def checks(self, signature: int) -> Checks:
        key = signature if signature in self._checks or len(self._checks) < _SIGNATURES else None
        return self._checks.get(key) or self._checks.setdefault(key, Checks())

    def paused(self) -> Doubt | None:
        """Why this call is not even tried."""
        self._pause -= 1
        return self._doubt if self._pause >= 0 else None

    def failed(self, doubt: Doubt, *, for_good: bool) -> None:
        """Many side effects happen once, such as setting a layer from its first batch. So the next call is tried."""
        self._doubt = Doubt(doubt.cause, doubt.remedy)
        self._pause = float("inf") if for_good else min(2**self._failures - 1, _LONGEST_PAUSE)
        self._failures += 1

    def succeeded(self) -> None:
        self._failures = 0
