"""A share's random numbers depend on the script's generators and on the share's place, and never on its machine."""

import contextlib
import random
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from paramserver.protocol.tensors import internals
from paramserver.shares.doubt import Doubt

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
GLOBALS: tuple[Any, ...] = (torch.default_generator, random._inst, np.random.mtrand._rand)
BY_PACKAGE = {"random": 2, "numpy": 3}
"""The places of the global generators that are slow to seed, among `generators`."""


def is_global(generator: Any) -> bool:
    return any(generator is each for each in GLOBALS) or isinstance(generator, random.SystemRandom)


def generators(device: torch.device, held: Sequence[Any]) -> list[Any]:
    """In the same order on every machine. The first is torch's for the device, which on a CPU is also the second."""
    if device.type == "mps":
        return [internals.mps_generator(), *GLOBALS, *held]
    if of_devices := getattr(getattr(torch, device.type, None), "default_generators", None):
        return [of_devices[device.index or 0], *GLOBALS, *held]
    return [torch.default_generator, *GLOBALS, *held]


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def _digest(state: Any) -> int:
    if isinstance(state, torch.Tensor):
        return xxhash.xxh3_64_intdigest(state.numpy().data)
    if isinstance(state, np.ndarray):
        return xxhash.xxh3_64_intdigest(state.data)
    if isinstance(state, dict):
        return hash(tuple(_digest(value) for value in state.values() if not isinstance(value, str))) % 2**64
    if isinstance(state, tuple):
        return hash((state[1], state[2] or 0)) % 2**64
    return hash(state) % 2**64


def _same(one: Any, other: Any) -> bool:
    return one.equal(other) if isinstance(one, torch.Tensor) else _digest(one) == _digest(other)


def seeds(sources: Sequence[Any], unused: Container[int] = ()) -> list[int | None]:
    """Read without drawing, so that a target with nothing random leaves the script's random numbers as they were."""
    wanted = {id(each): each for index, each in enumerate(sources) if index not in unused}
    digests = {identity: _digest(_get(each)) for identity, each in wanted.items()}
    return [digests.get(id(each)) for each in sources]


def advance(sources: Sequence[Any], drawn: Iterable[int]) -> None:
    """After a call that drew from these, so that the next call gets other seeds."""
    for generator in {id(sources[index]): sources[index] for index in drawn}.values():
        if isinstance(generator, torch.Generator):
            torch.rand((), generator=generator, device=generator.device)
        else:
            generator.random()


@contextlib.contextmanager
def seeded(sources: Sequence[Any], call_seeds: Sequence[int | None], place: int) -> Iterator[list[int]]:
    """Yields a list that afterwards holds the indices of the generators that were drawn from."""
    given = enumerate(zip(sources, call_seeds, strict=True))
    chosen = {id(generator): (index, generator, seed) for index, (generator, seed) in given if seed is not None}
    states, drawn = [], list[int]()
    for index, generator, call_seed in chosen.values():
        former, seed = _get(generator), xxhash.xxh3_64_intdigest(f"{call_seed} {index} {place}".encode()) >> 1
        _seed(generator, seed)
        states.append((index, generator, former, seed, _get(generator)))
    try:
        yield drawn
        for index, generator, _, seed, start in states:
            if not _same(_get(generator), start):
                drawn.append(index)
                if isinstance(generator, torch.Generator) and generator.initial_seed() != seed:
                    raise Doubt("it seeds a random generator", "Seed it outside the target.")
    finally:
        for _, generator, former, _, _ in states:
            _set(generator, former)
