"""Every share starts from the script's own generators, so a draw for the whole batch is the one that it would make."""

import contextlib
import functools
import random
import threading
import types
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from paramserver.protocol.tensors import internals
from paramserver.shares.following.tracer import running

PYTHONS = (random.Random, np.random.Generator, np.random.RandomState)
GENERATORS = (torch.Generator, *PYTHONS)
GLOBALS: tuple[Any, ...] = (torch.default_generator, random._inst, np.random.mtrand._rand)
_NO_DRAWS = frozenset({"seed", "getstate", "setstate", "get_state", "set_state", "spawn"})

States = Mapping[int, Any]
"""By the generator's place among `generators`."""


def is_global(generator: Any) -> bool:
    return any(generator is each for each in GLOBALS) or isinstance(generator, random.SystemRandom)


def of_device(device: torch.device) -> torch.Generator:
    if device.type == "mps":
        return internals.mps_generator()
    of_devices = getattr(getattr(torch, device.type, None), "default_generators", None)
    return of_devices[device.index or 0] if of_devices else torch.default_generator


def generators(device: torch.device, held: Sequence[Any]) -> list[Any]:
    """In the same order on every machine. The first is an accelerator's, or None."""
    return [None if device.type == "cpu" else of_device(device), *GLOBALS, *held]


def for_shares(drawn: Collection[int]) -> set[int]:
    """Where the whole batch draws from an accelerator's generator, its shares take their seeds from the CPU's."""
    return {*drawn, *[1] * (0 in drawn)}


def state(generator: Any) -> Any:
    """It can be compared, and pickled."""
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return _plain(generator.get_state(False) if hasattr(generator, "get_state") else generator.bit_generator.state)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else value


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(each) for key, each in value.items()}
    return np.frombuffer(value[1], value[0]).copy() if isinstance(value, tuple) else value


def set_state(generator: Any, new: Any) -> None:
    if isinstance(generator, torch.Generator):
        if new[0] == generator.device.type:
            generator.set_state(torch.frombuffer(bytearray(new[1]), dtype=torch.uint8))
        else:
            generator.manual_seed(xxhash.xxh3_64_intdigest(new[1]) >> 1)
    elif isinstance(generator, random.Random):
        generator.setstate(new)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _with_arrays(new)
    else:
        generator.set_state(_with_arrays(new))


def states(sources: Sequence[Any], among: Container[int] | None = None) -> dict[int, Any]:
    return {at: state(each) for at, each in enumerate(sources) if each is not None and (among is None or at in among)}


def set_states(sources: Sequence[Any], new: States) -> None:
    for at, each in new.items():
        if sources[at] is not None:
            set_state(sources[at], each)


def next_number(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
    return int(generator.random() * (1 << 53))


@contextlib.contextmanager
def seeded(generator: Any, seed: int) -> Iterator[None]:
    seed %= 1 << 63
    former = state(generator)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed if isinstance(generator, random.Random) else divmod(seed, 1 << 32))
    try:
        yield
    finally:
        set_state(generator, former)


def _traced(method: Any, *args: Any, **kwargs: Any) -> Any:
    return running.tracer.foreign(method, args, kwargs) if running.tracer else method(*args, **kwargs)


class Traced:
    """Stands for one of Python's or NumPy's generators, so that its draws are followed as torch's are."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._generator)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._generator, name)
        return functools.partial(_traced, found) if callable(found) and name not in _NO_DRAWS else found


def traced(value: Any) -> Any:
    return Traced(value) if issubclass(type(value), PYTHONS) and type(value) is not random.SystemRandom else value


_FUNCTIONS = [
    (vars(module), name, method, functools.partial(_traced, method))
    for module in (random, np.random)
    for name, method in vars(module).items()
    if isinstance(method, types.MethodType | types.BuiltinMethodType) and is_global(method.__self__)
    if name not in _NO_DRAWS
]
_users: list[None] = []
_lock = threading.Lock()


@contextlib.contextmanager
def global_draws_traced() -> Iterator[None]:
    """Within it, `random.random` and `np.random.rand` and their like go through this thread's tracer."""
    with _lock:
        _users.append(None)
        for module, name, method, stand_in in _FUNCTIONS:
            if module[name] is method:
                module[name] = stand_in
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            for module, name, method, stand_in in () if _users else _FUNCTIONS:
                if module[name] is stand_in:
                    module[name] = method
