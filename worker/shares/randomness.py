"""A share's random numbers depend on the script's generators and on the share's place, and never on its machine."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from paramserver.worker.shares.doubt import Doubt

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
GLOBALS: tuple[Any, ...] = (torch.default_generator, random._inst, np.random.mtrand._rand)


def is_global(generator: Any) -> bool:
    return any(generator is each for each in GLOBALS) or isinstance(generator, random.SystemRandom)


def generators(device: torch.device, held: Sequence[Any]) -> list[Any]:
    """In the same order on every machine. The first is torch's for the device, which on a CPU is also the second."""
    if device.type == "mps":
        return [torch.mps._get_default_mps_generator(), *GLOBALS, *held]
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


def _initial_seeds(sources: Sequence[Any]) -> list[int]:
    return [each.initial_seed() for each in sources if isinstance(each, torch.Generator)]


def seeds(sources: Sequence[Any]) -> list[int]:
    """Read without drawing, so that a target with nothing random leaves the script's random numbers as they were."""
    return [_digest(_get(generator)) for generator in sources]


def advance(sources: Sequence[Any], drawn: Iterable[int]) -> None:
    """After a call that drew from these, so that the next call gets other seeds."""
    for generator in {id(sources[index]): sources[index] for index in drawn}.values():
        if isinstance(generator, torch.Generator):
            torch.rand((), generator=generator, device=generator.device)
        else:
            generator.random()


@contextlib.contextmanager
def seeded(sources: Sequence[Any], call_seeds: Sequence[int], place: int) -> Iterator[list[int]]:
    """Yields a list that afterwards holds the indices of the generators that were drawn from."""
    states = [_get(generator) for generator in sources]
    for index, (generator, seed) in enumerate(zip(sources, call_seeds, strict=True)):
        _seed(generator, xxhash.xxh3_64_intdigest(f"{seed} {index} {place}".encode()) >> 1)
    start, drawn = seeds(sources), list[int]()
    initial = _initial_seeds(sources)
    try:
        yield drawn
        if _initial_seeds(sources) != initial:
            raise Doubt("it seeds a random generator", "Seed it outside the target.")
        drawn += [index for index, end in enumerate(seeds(sources)) if end != start[index]]
    finally:
        for generator, state in zip(sources, states, strict=True):
            _set(generator, state)
