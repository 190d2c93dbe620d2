"""What differs between kinds of device: which a machine has, waiting for them, their precision, and their memory."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from paramserver.protocol.tensors import numerics

_ROW, _ROWS = 4096, 1024
"""Words that a device sums to one number, and the rows that it widens at a time."""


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


def accelerators() -> list[torch.device]:
    """This machine's GPUs, of whichever kind torch was built for. Asking takes none of their memory."""
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return [torch.device(kind.type, index) for index in range(count(kind.type))] if kind else []


def make_current(device: torch.device) -> None:
    if device.index:
        getattr(torch, device.type).set_device(device)


def release_memory(device: torch.device) -> None:
    """What torch keeps for later tensors. After a device-side assert even this raises."""
    with contextlib.suppress(RuntimeError):
        getattr(torch, device.type).empty_cache()


def stages_in_pinned_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def fingerprint(tensor: Tensor) -> bytes:
    """Tells whether a tensor has changed where it is. On the CPU it is the digest."""
    return xxhash.xxh3_128_digest(condensed(tensor))


def condensed(tensor: Tensor) -> bytes | memoryview:
    """What a fingerprint is made of. Slices of whole mebibytes give, one after another, what their tensor gives.

    An accelerator sums its bits in rows, with odd factors that look random, so that a 2,000th reaches main memory.
    """
    if tensor.is_cpu or tensor.nbytes < 4 * _ROW:
        return numerics.bytes_of(tensor)
    flat = tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)
    flat, whole = flat.clone() if flat.storage_offset() % 4 else flat, len(flat) // (4 * _ROW) * 4 * _ROW
    rows = flat[:whole].view(torch.int32).view(-1, _ROW)
    sums = torch.cat([(block * _factors(tensor.device)).sum(1) for block in rows.split(_ROWS)])
    return numerics.bytes_of(torch.cat([sums.view(torch.uint8), flat[whole:]]))


@functools.cache
def _factors(device: torch.device) -> Tensor:
    drawn = torch.randint(1 << 62, (_ROW,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * drawn + 1).to(device)


@functools.cache
def stream_of(device: torch.device) -> str:
    """Devices that have the same draw the same numbers from a seed. On CUDA those depend on the model of GPU."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]
    full: Any
    """The value that rounds nothing."""

    @classmethod
    def of(cls, holder: Any, name: str, full: Any) -> "_Switch":
        return cls(functools.partial(getattr, holder, name), functools.partial(setattr, holder, name), full)

    def value(self) -> Any:
        """None for an older switch that a newer one contradicts, since torch then refuses to read it."""
        try:
            return self.read()
        except RuntimeError:
            return None


@functools.cache
def _float32_switches() -> list[_Switch]:
    """For TF32 and its like. The older come first, since they also set the newer, which torch has from 2.9."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    newer = (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn) if hasattr(cudnn, "conv") else ()
    return [
        _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        _Switch.of(cudnn, "allow_tf32", False),
        *(_Switch.of(each, "fp32_precision", "ieee") for each in newer),
    ]


def _float32_settings() -> tuple[Any, ...]:
    return tuple(each.value() for each in _float32_switches())


def _set_float32(values: Iterable[Any]) -> None:
    for switch, value in zip(_float32_switches(), values, strict=False):
        if value not in (None, switch.value()):
            switch.write(value)


class Precision(NamedTuple):
    """The process-wide settings of torch that change results."""

    float32: tuple[Any, ...]
    deterministic: bool
    only_warns: bool
    deterministic_cudnn: bool

    @classmethod
    def now(cls) -> "Precision":
        algorithms = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
        return cls(_float32_settings(), *algorithms, torch.backends.cudnn.deterministic)

    def apply(self) -> None:
        if self == Precision.now():
            return
        _set_float32(self.float32)
        torch.use_deterministic_algorithms(self.deterministic, warn_only=self.only_warns)
        torch.backends.cudnn.deterministic = self.deterministic_cudnn


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """For results that are to be compared. TF32 has ten bits, which would hide a fault or pass for one."""
    with contextlib.ExitStack() as stack:
        if device.type != "cpu":
            before = _float32_settings()
            stack.callback(_set_float32, before)
            # A switch that cannot be read could not be put back.
            _set_float32(
                None if was is None else each.full for each, was in zip(_float32_switches(), before, strict=True)
            )
        yield
