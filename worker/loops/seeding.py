"""The state of random generators: the global ones of torch, NumPy and Python, and those that a script makes."""

import random
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def capture(*, devices: bool = True) -> dict[str, Any]:
    """Of the global generators. A forked process must leave out the `devices`."""
    return {
        "torch": torch.get_rng_state().numpy(),
        "cuda": torch.cuda.get_rng_state_all() if devices and torch.cuda.is_initialized() else [],
        "mps": torch.mps.get_rng_state() if devices and torch.backends.mps.is_available() else None,
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }


def restore(state: dict[str, Any]) -> None:
    torch.set_rng_state(torch.as_tensor(state["torch"], device="cpu"))
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if state["mps"] is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def seed(number: int) -> None:
    """The global generators that `capture` saves without `devices`."""
    torch.default_generator.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


def state_of(generator: Any) -> tuple[str, Any]:
    """Its kind, and its state."""
    match generator:
        case torch.Generator():
            return f"torch {generator.device.type}", generator.get_state()
        case np.random.Generator():
            return type(generator.bit_generator).__name__, generator.bit_generator.state
        case np.random.RandomState():
            state: Any = generator.get_state(legacy=False)
            return f"legacy {state['bit_generator']}", state
        case random.SystemRandom():
            return "system", None
    return "python", generator.getstate()


def set_state(generator: Any, kind: str, state: Any) -> None:
    """A generator of another kind, as after moving a run to another device, is left as it is."""
    if state is None or kind != state_of(generator)[0]:
        return
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
