"""Says when the script next uses certain attributes of any parameter.

Meanwhile `nn.Parameter` has properties in their place. No parameter changes, so copies and pickles are plain.
"""

import gc
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paramserver.protocol.tensors import internals
from paramserver.shares.following import tracer

Watcher = Callable[[Tensor], None]


class _Watch:
    def __init__(self, *names: str) -> None:
        self._names, self._lock, self._watchers = names, threading.Lock(), set[Watcher]()

    def start(self, watcher: Watcher) -> None:
        """It is called with the parameter before each use, until it `stop`s."""
        if watcher not in self._watchers:
            with self._lock:
                for name in () if self._watchers else self._names:
                    setattr(nn.Parameter, name, self._property(getattr(Tensor, name)))
                self._watchers.add(watcher)

    def stop(self, watcher: Watcher) -> None:
        with self._lock:
            for name in self._names if self._watchers == {watcher} else ():
                delattr(nn.Parameter, name)
            self._watchers.discard(watcher)

    def _tell(self, parameter: Tensor) -> None:
        # A target that is being traced is shown no gradient, and its writes are taken back.
        for watcher in () if tracer.running.tracer else list(self._watchers):
            watcher(parameter)

    def _property(self, own: Any) -> property:
        def get(parameter: Tensor) -> Any:
            self._tell(parameter)
            if own.__name__ == internals.ASKED_BEFORE_A_SWAP:
                # A swap refuses a parameter that a graph still holds, as one of ours can until it is collected.
                gc.collect()
            return own.__get__(parameter)

        def assign(parameter: Tensor, value: Tensor | None = None) -> None:
            self._tell(parameter)
            own.__set__(parameter, value)

        # A compiled optimizer reads gradients too, and must not compile what follows from that.
        if internals.COMPILER in sys.modules:
            return property(*map(torch.compiler.disable, (get, assign, assign)))
        return property(get, assign, assign)


gradients = _Watch(*internals.GRADIENT, internals.ASKED_BEFORE_A_SWAP)
"""A swap, as `load_state_dict` can make, drops the gradient unread."""

values = _Watch("data", "copy_", "module_load")
"""The ways by which loading, converting and merging change a weight."""
