"""Which codec is in use, and how `--compress auto` chooses one."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from paramserver.core.cost import Links, exchange_seconds
from paramserver.protocol.codecs import coding, schemes
from paramserver.protocol.codecs.schemes import Scheme

log = logging.getLogger("paramserver")

NONE, AUTO = "none", "auto"

GOOD_ENOUGH = 1.05
"""Compression costs some accuracy, so the gentlest choice within this factor of the quickest is taken."""

_DECISIONS = (1, 4, 16)
"""Updates after which to choose. The first share's time includes warming up, so it is looked at again."""

_RECONSIDER_EVERY = 256
_TIMED_ELEMENTS = 1 << 20

Shapes = Sequence[tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True)
class UpdateCost:
    """What an update costs, as measured."""

    shapes: Shapes
    """Of the dense tensors that a push holds."""
    compute: float
    """Seconds for a share and the server's step."""
    links: Links
    chained: bool = False
    """Whether an exact exchange goes along a chain."""
    packed: float = 1.0
    """The fraction of its size that an exact exchange has on the link."""

    def exact_seconds(self) -> float:
        size = self.packed * sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in self.shapes)
        return exchange_seconds(size, size, self.links, chained=self.chained)


class Compression:
    def __init__(self, setting: str, *, local: bool) -> None:
        self.automatic = setting == AUTO
        self.name = NONE if self.automatic else setting
        self._local = local
        self._seconds_per_element: dict[str, float] = {}
        self._updates = 0
        self._told = False

    @property
    def scheme(self) -> Scheme | None:
        return None if self.name == NONE else schemes.scheme(self.name, local=self._local)

    def time_to_choose(self) -> bool:
        self._updates += 1
        return self.automatic and (self._updates in _DECISIONS or self._updates % _RECONSIDER_EVERY == 0)

    def choose(self, conditions: UpdateCost | None) -> None:
        """`conditions` is None while no worker's weights cross a network."""
        name, why = NONE, "no weights cross a network"
        if conditions:
            seconds = self.predict(conditions)
            name = self.best(seconds)
            # Close calls would otherwise flip back and forth with the noise.
            if self._told and self.name != NONE and seconds[self.name] <= seconds[name] * GOOD_ENOUGH:
                return
            exact, chosen = (f"{seconds[each] * 1e3:.0f} ms" for each in (NONE, name))
            why = f"on {conditions.links.slowest * 8e-6:.0f} Mbit/s an exact update takes about {exact}, and "
            why += "compressing would gain little" if name == NONE else f"a compressed one {chosen}"
        if name != self.name or not self._told:
            log.info("--compress auto chose %s%s: %s.", name, f" in place of {self.name}" if self._told else "", why)
        self.name, self._told = name, True

    @staticmethod
    def best(seconds: dict[str, float]) -> str:
        return next(name for name in seconds if seconds[name] <= min(seconds.values()) * GOOD_ENOUGH)

    def predict(self, conditions: UpdateCost) -> dict[str, float]:
        """Seconds an update with each choice, from the gentlest to the strongest."""
        return {name: self._seconds(name, conditions) for name in (NONE, *schemes.AUTO_CANDIDATES)}

    def _seconds(self, name: str, conditions: UpdateCost) -> float:
        if name == NONE:
            return conditions.compute + conditions.exact_seconds()
        shapes, scheme = conditions.shapes, schemes.scheme(name, local=self._local)
        up, down = (sum(coding.wire_bytes(spec, *each) for each in shapes) for spec in scheme)
        # Each direction encodes and decodes once on the way, and the server decodes the other pushes too.
        elements = sum(torch.Size(shape).numel() for shape, _ in shapes) * (2 + conditions.links.workers / 3)
        coding_seconds = elements * self._time_codec(scheme.up, shapes)
        return conditions.compute + coding_seconds + exchange_seconds(up, down, conditions.links)

    def _time_codec(self, spec: str, shapes: Shapes) -> float:
        """Seconds an element to encode and decode, timed here on (part of) the largest tensor."""
        if spec not in self._seconds_per_element:
            shape = max((torch.Size(shape) for shape, _ in shapes), key=torch.Size.numel) or torch.Size([1])
            rows = min(shape[0], max(1, _TIMED_ELEMENTS // max(1, shape[1:].numel())))
            generator = torch.Generator().manual_seed(0)
            sample = torch.randn(rows, *shape[1:], generator=generator, dtype=torch.float32, device="cpu")
            timings = []
            for _ in range(2):
                began = time.perf_counter()
                coding.decode(coding.encode(spec, sample, {}), sample.shape, sample.dtype)
                timings.append(time.perf_counter() - began)
            self._seconds_per_element[spec] = min(timings) / max(1, sample.numel())
        return self._seconds_per_element[spec]
