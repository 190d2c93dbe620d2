"""Train one PyTorch model on whatever machines share a LAN."""

import importlib
from typing import TYPE_CHECKING, Any

from paramserver.protocol.errors import Error
from paramserver.protocol.release import RELEASE

if TYPE_CHECKING:
    from paramserver.programs import Server, Share, Worker
    from paramserver.run import Run, join

__all__ = ["Error", "Run", "Server", "Share", "Worker", "join"]
__version__ = RELEASE

_HOMES = {"join": "run", "Run": "run", "Server": "programs", "Worker": "programs", "Share": "programs"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the commands which need no torch start at once."""
    if name not in _HOMES:
        raise AttributeError(f"module 'paramserver' has no attribute {name!r}")
    return getattr(importlib.import_module(f"paramserver.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
