"""What differs between kinds of device: waiting for their work, their precision, and which of them a machine has."""

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch


def synchronize(devices: Iterable[torch.device]) -> None:
    """An accelerator only queues its work, and each thread has a queue of its own."""
    for device in devices:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)


def now(device: torch.device) -> float:
    """Once the device has done what it was given."""
    if device.type != "cpu":
        synchronize([device])
    return time.perf_counter()


def count(kind: str) -> int:
    """Of this machine's devices of a kind."""
    counter = getattr(getattr(torch, kind, None), "device_count", None)
    return int(counter()) if counter else 0


@functools.cache
def stream_of(device: torch.device) -> str:
    """Devices that have the same draw the same numbers from a seed. On CUDA those depend on the model of GPU."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _tf32_switches() -> list[tuple[Any, str, tuple[Any, Any]]]:
    """With their values for off and on. From 2.9 torch has new ones, and raises if the old are read after those."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        return [(each, "fp32_precision", ("ieee", "tf32")) for each in (matmul, cudnn.conv, cudnn.rnn)]
    return [(each, "allow_tf32", (False, True)) for each in (matmul, cudnn, cudnn)]


class Precision(NamedTuple):
    """The process-wide settings of torch that change results."""

    tf32: tuple[bool, ...]
    """For matrix products, convolutions and recurrent layers on CUDA."""
    deterministic: bool
    only_warns: bool
    deterministic_cudnn: bool

    @classmethod
    def now(cls) -> "Precision":
        tf32 = tuple(getattr(holder, name) == on for holder, name, (_, on) in _tf32_switches())
        algorithms = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
        return cls(tf32, *algorithms, torch.backends.cudnn.deterministic)

    def apply(self) -> None:
        if self == Precision.now():
            return
        for (holder, name, values), on in zip(_tf32_switches(), self.tf32, strict=True):
            if (getattr(holder, name) == values[True]) != on:
                setattr(holder, name, values[on])
        torch.use_deterministic_algorithms(self.deterministic, warn_only=self.only_warns)
        torch.backends.cudnn.deterministic = self.deterministic_cudnn


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """For results that are to be compared. TF32 has ten bits, which would hide a fault or pass for one."""
    switches = _tf32_switches() if device.type != "cpu" else []
    with contextlib.ExitStack() as stack:
        for holder, name, (off, on) in switches:
            if getattr(holder, name) == on:
                stack.callback(setattr, holder, name, on)
                setattr(holder, name, off)
        yield
