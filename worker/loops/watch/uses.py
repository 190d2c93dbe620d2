"""Sees each torch call between `run.step` and the next turn, where a worker has no business with the model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paramserver.protocol.tensors import internals
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.worker.loops.experiment.script_files import current_line
from paramserver.worker.loops.watch.mode import BackgroundMode

_NO_VALUES = frozenset(
    [
        "size",
        "dim",
        "numel",
        "nelement",
        "element_size",
        "stride",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "get_device",
        "__len__",
        "__hash__",
        "requires_grad_",
        "zeros_like",
        "ones_like",
        "empty_like",
        "full_like",
        "rand_like",
        "randn_like",
        "new_zeros",
        "new_ones",
        "new_empty",
        "new_full",
        "new_tensor",
    ]
)
_VALUE_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag")
_OPERATORS_THAT_WRITE = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")


def reads_values(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "") in _VALUE_ATTRIBUTES
    return name not in _NO_VALUES


def value_arguments(func: Any, args: Any, kwargs: Any) -> Any:
    """`to` and `type_as` take only a dtype and a device from their other arguments."""
    return args[:1] if getattr(func, "__name__", "") in ("to", "type_as") else (*args, *kwargs.values())


def writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _OPERATORS_THAT_WRITE or (name.endswith("_") and not name.endswith("__"))


class Uses(BackgroundMode):
    def __init__(self, model: ModelTensors, before_use: Callable[[int], None]) -> None:
        super().__init__()
        self._model, self._before_use = model, before_use
        self._by_memory: dict[int, list[int]] | None = None
        self.used: dict[int, str] = {}
        """By tensor, the script's line that first used it."""
        self.written: dict[int, str] = {}
        """The same for a call that writes in place."""
        self.compiled = False
        """Whether compiled code, which hides its calls, used a parameter."""

    def start(self) -> None:
        self.used, self.written, self.compiled, self._by_memory = {}, {}, False, None
        super().start()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            for argument in args:
                if isinstance(argument, nn.Parameter):
                    self.compiled = True
        elif self.active and reads_values(func):
            self._see(func, args, kwargs)
        return func(*args, **kwargs)

    def _see(self, func: Any, args: Any, kwargs: Any) -> None:
        for index in self._reached(value_arguments(func, args, kwargs)):
            if index not in self.used:
                self._before_use(index)
                self.used[index] = current_line()
        if self.used and writes(func):
            for index in self._reached(args[:1]):
                if index not in self.written:
                    self.written[index] = current_line()

    def _reached(self, arguments: Any) -> Iterator[int]:
        for argument in arguments:
            if isinstance(argument, list | tuple):
                yield from self._reached(argument) if argument and isinstance(argument[0], Tensor) else ()
            elif isinstance(argument, Tensor):
                if self._by_memory is None:
                    self._by_memory = {}
                    for index in range(len(self._model)):
                        self._by_memory.setdefault(_memory(self._model[index]), []).append(index)
                yield from self._sharing(argument, self._by_memory.get(_memory(argument), []))

    def _sharing(self, tensor: Tensor, candidates: list[int]) -> list[int]:
        """Several tensors may lie in one block of memory, as an LSTM's do on a GPU."""
        if len(candidates) < 2:
            return candidates
        start = tensor.data_ptr()
        return [at for at in candidates if 0 <= start - self._model[at].data_ptr() < self._model[at].nbytes]


def _memory(tensor: Tensor) -> int:
    return internals.storage_of(tensor) if internals.has_storage(tensor) else id(tensor)
