"""A worker with no script serves one run in this process: under `--once`, for a supervisor, or as a launcher's rank."""

import gc
import importlib
from collections.abc import Callable
from typing import Any

import torch

from paramserver.launch.discovery import Finder
from paramserver.protocol import limits
from paramserver.protocol.errors import UsageError
from paramserver.protocol.release import PYTHON
from paramserver.protocol.tensors import devices, internals
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.settings import Settings
from paramserver.worker.cache import TensorCache
from paramserver.worker.call_worker import CallWorker, DeviceFailed
from paramserver.worker.link import ServerLink
from paramserver.worker.threads import ThreadBudget

_CPU = torch.device("cpu")


def device_for(name: str | None) -> torch.device:
    """It takes none of the device's memory, since the wait for a run may be long."""
    if name is None:
        return next(iter(devices.accelerators()), _CPU)
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return _CPU
    counts = {each: devices.count(each) for each in ("cuda", "mps", "xpu", kind)}
    if int(index or 0) >= counts.get(kind, 0):
        present = ["cpu", *(f"{each}:{number}" for each, count in counts.items() for number in range(count))]
        raise UsageError(
            f"--device {name} is not a device that torch {torch.__version__} finds on this machine. "
            f"It finds: {', '.join(present)}."
        )
    return torch.device(name)


def other_gpus(device: torch.device) -> list[str]:
    return [str(each) for each in devices.accelerators() if each != device]


def serve(settings: Settings, device: torch.device, **hello: Any) -> None:
    """Until the run ends. What fails on a GPU is tried again on the CPU."""
    try:
        _worker_for(settings, device, hello).serve()
        return
    except DeviceFailed:
        pass
    gc.collect()
    devices.release_memory(device)
    _worker_for(settings, _CPU, hello).serve()


def _worker_for(settings: Settings, device: torch.device, hello: dict[str, Any]) -> CallWorker:
    assert settings.trust
    keys, server = Keys.from_key(settings.trust), settings.server
    devices.make_current(device)
    locate: Callable[[], Address] = (lambda: server) if server else Finder(keys).locate
    hello = hello | {"manifest": [], "python": PYTHON, "device": device.type, "caches": bool(settings.cache)}
    link = ServerLink(locate, keys, name=settings.name, wait=settings.wait, largest=limits.CALL_BYTES, **hello)
    return CallWorker(link, ThreadBudget(settings.threads), device, TensorCache(settings.cache))


def warm_up() -> None:
    """Torch imports this at the first operation that is watched, which would make the first answer seconds late."""
    importlib.import_module(internals.COMPILER)
