"""Tells when a turn uses a tensor that is not what the server has in its place.

Between loops a worker's weights are an update behind the server's. Whatever it computes from them there is harmless,
such as a validation loss, until a turn uses it, as it would a copy of the model for a teacher.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.worker.loops.experiment.script_files import current_line
from paramserver.worker.loops.watch.mode import BackgroundMode
from paramserver.worker.loops.watch.uses import reads_values, value_arguments, writes


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _storages(value) if value and isinstance(value[0], Tensor) else ()
        elif isinstance(value, Tensor) and internals.has_storage(value):
            yield value.untyped_storage()


class Outdated(BackgroundMode):
    def __init__(self, model: ModelTensors) -> None:
        super().__init__()
        self._model = model
        self._weights: set[int] = set()
        self._marked: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        """What each is, in the words of a warning."""
        self._in_turn = False
        self.used: str | None = None

    def between_loops(self) -> None:
        self.stop()
        self._weights = {
            internals.identity(each) for each in _storages(self._model[at] for at in range(len(self._model)))
        }
        self._in_turn = False
        self.start()

    def mark(self, tensor: Tensor, what: str) -> None:
        for storage in _storages([tensor]):
            self._marked[storage] = what

    def begin_turn(self) -> None:
        self._in_turn = True
        if self._marked and not self.used:
            self.start()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and self.active and reads_values(func):
            with internals.no_function_modes():
                self._see(func, args, kwargs, result)
        return result

    def _see(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        read = list(_storages(value_arguments(func, args, kwargs)))
        what = next((self._marked[each] for each in read if each in self._marked), None)
        if self._in_turn:
            self.used = self.used or what
        elif what or any(internals.identity(each) in self._weights for each in read):
            what = what or f"a tensor that {current_line()} computed from the weights between loops"
            for storage in _storages([args[0] if writes(func) and args else result]):
                if internals.identity(storage) not in self._weights:
                    self._marked[storage] = what
