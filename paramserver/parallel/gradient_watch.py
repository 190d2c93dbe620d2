"""Says when the script next reads or sets the gradient of any parameter.

Meanwhile `nn.Parameter` has a property in the place of `.grad`. No parameter changes, so copies and pickles are plain.
"""

import sys
import threading
from collections.abc import Callable

import torch
from torch import Tensor, nn

from paramserver.protocol.tensors import internals
from paramserver.shares.following import tracer

_lock = threading.Lock()
_watchers: set[Callable[[], None]] = set()


def start(watcher: Callable[[], None]) -> None:
    """It is called before each use, until it `stop`s."""
    if watcher not in _watchers:
        with _lock:
            for name in () if _watchers else internals.GRADIENT:
                setattr(nn.Parameter, name, _attribute())
            _watchers.add(watcher)


def stop(watcher: Callable[[], None]) -> None:
    with _lock:
        for name in internals.GRADIENT if _watchers == {watcher} else ():
            delattr(nn.Parameter, name)
        _watchers.discard(watcher)


def _tell() -> None:
    # A target that is being traced is shown no gradient.
    for watcher in () if tracer.running.tracer else list(_watchers):
        watcher()


def _get(parameter: Tensor) -> Tensor | None:
    _tell()
    return internals.gradient(parameter)


def _set(parameter: Tensor, value: Tensor | None = None) -> None:
    _tell()
    internals.set_gradient(parameter, value)


def _attribute() -> property:
    # A compiled optimizer reads gradients too, and must not compile what follows from that.
    get, set_ = map(torch.compiler.disable, (_get, _set)) if internals.COMPILER in sys.modules else (_get, _set)
    return property(get, set_, set_)
