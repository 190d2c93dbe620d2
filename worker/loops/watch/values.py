"""The script's objects of which only the server's copy counts: `state`, extra state and the loader."""

import operator
from collections import deque
from collections.abc import Collection
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from paramserver.protocol.tensors import internals
from paramserver.shares.reachable import PLAIN
from paramserver.worker.loops.experiment import summaries

_MOST_ITEMS = 100
"""Of a longer list or dict only the length is watched."""
_MOST_HOLDERS = 200
_MOST_ELEMENTS = 256


class Values:
    """It is read twice in every turn, so it finds the holders once and then runs at the speed of C."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._holders: list[tuple[str, str, Any]] = []
        """Each small one's name, the format of its members' names, and itself."""
        self._views: list[Collection[Any]] = []
        self._measured: list[tuple[str, Any, Any]] = []
        """Anything else, with a function that shows its changes."""
        self._kept: list[tuple[Any, ...]] = []
        self._measures: list[Any] = []
        seen, waiting = set[int](), deque(roots.items())
        while waiting and len(seen) < _MOST_HOLDERS:
            name, value = waiting.popleft()
            if type(value) not in PLAIN and id(value) not in seen:
                seen.add(id(value))
                waiting += self._add(name, value)

    def _add(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Returns its members."""
        if isinstance(value, Tensor):
            if not (value.is_inference() or isinstance(value, nn.Parameter)):
                self._measured.append((name, internals.version, value))
            return []
        if isinstance(value, np.ndarray):
            if not isinstance(value, np.memmap):
                self._measured.append((name, _excerpt, value))
            return []
        holder, form = value, "{}[{!r}]"
        if not isinstance(value, dict | list | tuple | set | deque):
            # A module's parameters have a watch of their own, and so have an optimizer's settings.
            wanted = isinstance(value, DataLoader | Dataset | Sampler) or name.endswith(
                (".sampler", ".batch_sampler", ".dataset")
            )
            if isinstance(value, nn.Module | Optimizer) or not (wanted or hasattr(type(value), "state_dict")):
                return []
            holder, form = getattr(value, "__dict__", {}), "{}.{}"
        if len(holder) > _MOST_ITEMS:
            self._measured.append((name, len, holder))
            return []
        if not isinstance(holder, tuple):
            self._holders.append((name, form, holder))
            self._views.append(holder.values() if isinstance(holder, dict) else holder)
        return [(form.format(name, key), member) for key, member in _members(holder)]

    def keep(self) -> None:
        self._kept = list(map(tuple, self._views))
        self._measures = [measure(value) for _, measure, value in self._measured]

    def changed(self) -> str | None:
        """The name of something that has changed since `keep`."""
        for (name, measure, value), before in zip(self._measured, self._measures, strict=True):
            if measure(value) != before:
                return name
        flat = chain.from_iterable
        if list(map(len, self._views)) == list(map(len, self._kept)) and all(
            map(operator.is_, flat(self._views), flat(self._kept))
        ):
            return None
        for (name, form, holder), before in zip(self._holders, self._kept, strict=True):
            for (key, new), old in zip(_members(holder), before, strict=False):
                if new is not old and not (type(new) is type(old) and type(new) in PLAIN and new == old):
                    return form.format(name, key)
            if len(holder) != len(before):
                return name
        return None


def _members(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _excerpt(array: Any) -> bytes:
    return bytes(array.flat[:: array.size // _MOST_ELEMENTS | 1].tobytes())


class ExtraState:
    """What get_extra_state() returns may be made anew each time, so it is compared by value."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [
            (name or type(module).__name__, module)
            for name, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        ]
        self._kept: list[Any] = []

    def _read(self) -> list[Any]:
        return [summaries.of_parts(module.get_extra_state()) for _, module in self._modules]

    def keep(self) -> None:
        self._kept = self._read()

    def changed(self) -> str | None:
        for (name, _), old, new in zip(self._modules, self._kept, self._read(), strict=True):
            if old != new:
                return f"the extra state of {name}"
        return None
