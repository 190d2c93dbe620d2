"""Train one PyTorch model on whatever machines share a LAN."""

import importlib
from typing import TYPE_CHECKING, Any

from paramserver.parallel import parallel
from paramserver.protocol.errors import Error
from paramserver.protocol.release import RELEASE

if TYPE_CHECKING:
    from paramserver.loops.programs import Server, Share, Worker
    from paramserver.loops.run import Run, join
    from paramserver.monitor.figures import log

__all__ = ["Error", "Run", "Server", "Share", "Worker", "join", "log", "parallel"]
__version__ = RELEASE

_MODULES = {
    "join": "loops.run",
    "log": "monitor.figures",
    "Run": "loops.run",
    "Server": "loops.programs",
    "Worker": "loops.programs",
    "Share": "loops.programs",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the commands which need no torch start at once."""
    if name not in _MODULES:
        raise AttributeError(f"module 'paramserver' has no attribute {name!r}")
    return getattr(importlib.import_module(f"paramserver.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
