"""A draw for each sample, such as dropout's. Each share makes its own, and the generator moves alike in all."""

import contextlib
from typing import Any

import torch

from paramserver.shares import randomness
from paramserver.shares.doubt import Doubt
from paramserver.shares.following.torch_calls import TorchCall


def generator_of(call: TorchCall) -> Any:
    """If it is a method of one of Python's or NumPy's generators."""
    owner = getattr(call.func, "__self__", None)
    return owner if isinstance(owner, randomness.PYTHONS) else None


def device_of(call: TorchCall) -> torch.device:
    return torch.device(call.kwargs.get("device") or (call.tensors[0].device if call.tensors else "cpu"))


class Draws:
    def __init__(self, generators: list[Any], place: int, *, by_site: bool) -> None:
        """With `by_site`, draws in a loop over samples are all alike, so that the check can compare them."""
        self._known, self._place, self._by_site = generators, place, by_site
        self._seeds: set[tuple[int, int]] = set()
        self._uneven: dict[int, int] = {}
        self._count = 0

    def begin(self) -> None:
        """Of a phase, once the generators are as the call found them."""
        self._seeds |= {(id(each), each.initial_seed()) for each in self._known if isinstance(each, torch.Generator)}

    def _source(self, call: TorchCall) -> Any:
        """For torch's global generators always the CPU's, which every machine has, and which checkpointing restores."""
        source = generator_of(call) or call.kwargs.get("generator") or torch.default_generator
        if not any(source is each for each in self._known):
            raise Doubt("it draws for each sample from a generator that it does not hold", "Make it an attribute.")
        if isinstance(source, torch.Generator) and (id(source), source.initial_seed()) not in self._seeds:
            raise Doubt("it seeds a random generator, and then draws for each sample", "Seed it outside the target.")
        return source

    def number(self, call: TorchCall) -> int:
        """For a draw that every share makes once."""
        return randomness.next_number(self._source(call))

    def uneven_seed(self, call: TorchCall, site: int) -> int:
        """For a draw that shares may make unequally often."""
        source, self._count = self._source(call), self._count + 1
        if id(source) not in self._uneven:
            self._uneven[id(source)] = randomness.next_number(source)
        return site if self._by_site else hash((self._uneven[id(source)], self._place, self._count))

    @staticmethod
    def seeded(call: TorchCall, seed: int) -> contextlib.AbstractContextManager[None]:
        generator = generator_of(call) or call.kwargs.get("generator") or randomness.of_device(device_of(call))
        return randomness.seeded(generator, seed)
