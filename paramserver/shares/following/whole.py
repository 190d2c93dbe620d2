"""Runs a target on a whole batch, which needs no following."""

from typing import Any

from paramserver.shares.following.torch_calls import TorchCall
from paramserver.shares.following.tracer import Tracer


class Whole(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.numbers: dict[int, float] = {}
        """By site, the sum of the numbers that Python gave it. A setting that differs between machines shows there."""

    def trace(self, call: TorchCall, site: int) -> Any:
        self.numbers[site] = self.numbers.get(site, 0.0) + sum(x for x in call.numbers if abs(x) < 1e30)
        return call.run()
