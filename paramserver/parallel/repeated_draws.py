"""Notices a script that sets the generators back, so that a call with gradients draws what one without them drew.

Gradient caching does that. Each share makes its own draws, so two calls with other shares would have other masks.
"""

import contextlib
from collections.abc import Iterator

import torch

from paramserver.shares import randomness
from paramserver.shares.doubt import Elsewhere, Feasible

_MOST = 4096

DOUBT = Elsewhere(
    "the script repeats a call's random draws, as gradient caching does, and other shares would draw other masks",
    Feasible("Turn dropout off, or use a loss that caches no gradients."),
)


class RepeatedDraws:
    def __init__(self) -> None:
        self.seen = False
        self._starts: set[int] = set()
        """Of the calls without gradients that drew, since the latest step."""
        self._steps = 0

    @contextlib.contextmanager
    def around(self, device: torch.device, steps: int) -> Iterator[None]:
        """A call, after so many of the optimizers' steps."""
        if steps != self._steps or len(self._starts) > _MOST:
            self._starts, self._steps = set(), steps
        if torch.is_grad_enabled():
            self.seen = self.seen or (bool(self._starts) and _state(device) in self._starts)
            yield
            return
        start = _state(device)
        yield
        if _state(device) != start:
            self._starts.add(start)


def _state(device: torch.device) -> int:
    return hash(tuple(map(randomness.state, (torch.default_generator, randomness.of_device(device)))))
