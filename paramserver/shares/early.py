"""Backward before the script asks for it. Gradients are linear in the seeds, so those of a guess are scaled later."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paramserver.shares import graphs

Seeds = Mapping[int, Tensor]
"""The gradients of one piece's outputs, by their indices."""

ANY, SIMILAR, SAME = 1e6, 1.4, 1.0
"""How many times larger or smaller than the guess the seeds may turn out. Half precision overflows at another scale,
so there a change of GradScaler's must not pass."""


class Guess(NamedTuple):
    """The seeds of the previous call, which were all scalars. An index counts from the end, where the losses are."""

    first: Mapping[int, float]
    """For the piece that begins the batch, which alone gets the gradient of what all have alike."""
    others: Mapping[int, float]
    reach: float

    @classmethod
    def after(cls, seeds: Sequence[tuple[int, int, Seeds]], reach: float) -> "Guess | None":
        """From each piece's place in the batch, its number of tensors, and its seeds."""
        found: dict[bool, dict[int, float]] = {}
        for place, count, of_piece in seeds:
            if any(seed.numel() != 1 or seed.is_complex() or seed.is_sparse for seed in of_piece.values()):
                return None
            if (place > 0) not in found:
                found[place > 0] = {index - count: float(seed) for index, seed in of_piece.items()}
        if not found or not all(math.isfinite(value) for each in found.values() for value in each.values()):
            return None
        return cls(found.get(False) or found[True], found.get(True) or found[False], reach)


class Early:
    """The seeds that one machine has guessed for its pieces of a call."""

    def __init__(self, guess: Guess) -> None:
        self._guess, self._reach = guess, guess.reach
        self._used: list[Seeds] = []

    def seeds(self, place: int, outputs: Sequence[Tensor], *, runs_python: bool) -> Seeds | None:
        """For the next piece. None if its outputs are not like the previous call's."""
        guessed = {len(outputs) + at: x for at, x in (self._guess.others if place else self._guess.first).items()}
        if not all(at >= 0 and outputs[at].requires_grad and outputs[at].numel() == 1 for at in guessed):
            return None
        # An autograd Function need not be linear: it may clip its gradient.
        if runs_python and graphs.python_nodes(outputs):
            self._reach = SAME
        self._used.append({at: torch.full_like(outputs[at], value) for at, value in guessed.items()})
        return self._used[-1]

    def factor(self, seeds: Sequence[Seeds]) -> float | None:
        """What turns the gradients for the guess into those for the true seeds of each piece, if any number does."""
        if [each.keys() for each in seeds] != [each.keys() for each in self._used]:
            return None
        pairs = [(true[at], used[at]) for true, used in zip(seeds, self._used, strict=True) for at in used]
        values = [(float(true), float(used), torch.finfo(used.dtype).eps) for true, used in pairs]
        true, used, _ = max(values, key=lambda each: abs(each[1]))
        if not used or not 1 / self._reach <= abs(factor := true / used) <= self._reach:
            return None
        if self._reach == SAME:
            return 1.0 if all(true == used for true, used, _ in values) else None
        return factor if all(math.isclose(true, factor * used, rel_tol=8 * eps) for true, used, eps in values) else None


def scaled(gradient: Tensor, factor: float) -> Tensor:
    return gradient if factor == 1 else gradient.mul_(factor)
