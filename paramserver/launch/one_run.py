"""A worker with no script serves one run in this process: under `--once`, for a supervisor, or as a launcher's rank."""

import importlib
from collections.abc import Callable

import torch

from paramserver.launch.discovery import Finder
from paramserver.protocol import limits
from paramserver.protocol.errors import UsageError
from paramserver.protocol.release import PYTHON
from paramserver.protocol.tensors import devices, internals
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.settings import Settings
from paramserver.worker.call_worker import CallWorker
from paramserver.worker.link import ServerLink
from paramserver.worker.threads import ThreadBudget


def device_for(name: str | None) -> torch.device:
    """It takes none of the device's memory, since the wait for a run may be long."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    counts = {each: devices.count(each) for each in ("cuda", "mps", "xpu", kind)}
    if int(index or 0) >= counts.get(kind, 0):
        present = ["cpu", *(f"{each}:{number}" for each, count in counts.items() for number in range(count))]
        raise UsageError(
            f"--device {name} is not a device that torch {torch.__version__} finds on this machine. "
            f"It finds: {', '.join(present)}."
        )
    return torch.device(name)


def worker_for(settings: Settings, device: torch.device) -> CallWorker:
    assert settings.trust
    keys, server = Keys.from_key(settings.trust), settings.server
    if device.index is not None and device.type != "mps":
        getattr(torch, device.type).set_device(device)
    locate: Callable[[], Address] = (lambda: server) if server else Finder(keys).locate
    link = ServerLink(
        locate, keys, name=settings.name, wait=settings.wait, largest=limits.CALL_BYTES, manifest=[], python=PYTHON
    )
    return CallWorker(link, ThreadBudget(settings.threads), device)


def warm_up() -> None:
    """Torch imports this at the first operation that is watched, which would make the first answer seconds late."""
    importlib.import_module(internals.COMPILER)
