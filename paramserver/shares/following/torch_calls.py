"""One call of a torch function, taken apart into its tensors and its numbers. Every call pays for it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.shares import watch

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITES = frozenset({"__setitem__", "set data", "set grad", *(f"__i{name}__" for name in _OPERATORS.split())})
_PLAIN = frozenset(
    """
    size dim ndimension numel nelement __len__ __hash__ stride element_size storage_offset data_ptr untyped_storage
    get_device is_contiguous is_floating_point is_complex is_inference is_conj is_neg is_pinned is_set_to is_signed
    is_same_size result_type lift_fresh __repr__ device cudnn_is_acceptable
    """.split()  # noqa: SIM905
)
_VIEWS = frozenset({"data", "T", "mT", "H", "mH", "real", "imag", "grad"})
_SHAPE_ONLY = {"to": slice(1), "type_as": slice(1)}
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
READS = frozenset(
    {"item", "tolist", "numpy", "__array__", "__bool__", "is_nonzero", "__int__", "__float__", "__index__"}
    | {"__complex__", "__format__", "__dlpack__"}
)
"""What takes a tensor's values to Python."""


class Function(NamedTuple):
    name: str
    number: int
    """The same on every machine."""
    plain: bool
    """It reads no value, as `shape` does."""
    writes: bool
    watched: bool
    operands: slice | None
    """Of its tensors, those whose values count, if not all do."""


functions: dict[Any, Function] = {}


def classify(func: Any) -> Function:
    name = getattr(func, "__name__", type(func).__name__).partition(".")[0]
    plain = name in _PLAIN or name.startswith(internals.BOOKKEEPING)
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        name, plain = f"{name.strip('_')} {attribute}", name == "__get__" and attribute not in _VIEWS
    writes = name in _WRITES or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
    operands = slice(1, None) if name == "new" or name.startswith("new_") else _SHAPE_ONLY.get(name)
    if len(functions) > 4096:
        functions.clear()
    number = xxhash.xxh32_intdigest(name.encode())
    found = functions[func] = Function(name, number, plain, writes, writes or name in watch.SPECIAL, operands)
    return found


class _Gap:
    """Where a tensor was."""


class TorchCall:
    __slots__ = ("args", "from_data", "func", "function", "key", "kwargs", "numbers", "tensors")

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.function = function = functions.get(func) or classify(func)
        self.tensors: list[Tensor] = []
        self.numbers: list[int | float] = []
        self.key: list[Any] = [func, *kwargs]
        """All of it but the tensors' values."""
        self.from_data = function.name in _FROM_DATA and any(isinstance(v, list | tuple | np.ndarray) for v in args)
        if not self.from_data:
            self._take(args)
            if kwargs:
                self._take(kwargs.values())
            if function.operands:
                self.tensors = self.tensors[function.operands]

    def _take(self, values: Iterable[Any]) -> None:
        key = self.key
        for value in values:
            kind = type(value)
            if kind is int or kind is float:
                self.numbers.append(value)
                key += kind, value
            elif isinstance(value, Tensor):
                self.tensors.append(value)
                key += value.shape, value.dtype
            elif value is None or kind is str:
                key.append(value)
            elif isinstance(value, tuple | list):
                key += kind, len(value)
                self._take(value)
            elif kind is slice:
                key.append(kind)
                self._take((value.start, value.stop, value.step))
            elif isinstance(value, np.integer | np.floating):
                self._take([value.item()])
            elif kind is np.ndarray:
                key += kind, value.shape, value.dtype
            else:
                key += kind, value if kind in (bool, torch.dtype, complex) else None

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def written(self) -> Tensor | None:
        """The tensor that it changes in place."""
        out = self.kwargs.get("out")
        if out is None and (self.function.writes or self.kwargs.get("inplace")):
            out = self.args[0] if self.args else next(iter(self.kwargs.values()))
        return out if isinstance(out, Tensor) else None

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def _mapped(self, kinds: Any, change: Callable[[Any], Any]) -> "TorchCall":
        def visit(value: Any) -> Any:
            if isinstance(value, kinds) and not isinstance(value, bool):
                return change(value)
            if isinstance(value, slice):
                return slice(*map(visit, (value.start, value.stop, value.step)))
            if isinstance(value, tuple | list):
                return (list if isinstance(value, list) else tuple)(map(visit, value))
            return value

        return TorchCall(self.func, visit(self.args), {name: visit(value) for name, value in self.kwargs.items()})

    def with_tensors(self, tensors: Sequence[Any]) -> "TorchCall":
        new = {id(old): each for old, each in zip(self.tensors, tensors, strict=True)}
        return self._mapped(Tensor, lambda tensor: new.get(id(tensor), tensor))

    def with_numbers(self, numbers: Iterable[int | float]) -> "TorchCall":
        new = iter(numbers)
        return self._mapped((int, float, np.integer, np.floating), lambda _: next(new))

    def later(self) -> Callable[[Sequence[Tensor]], Any]:
        """A function of other tensors, which does not keep these alive."""
        gaps = [_Gap() for _ in self.tensors]
        empty, places = self.with_tensors(gaps), {id(gap): place for place, gap in enumerate(gaps)}
        return lambda tensors: empty._mapped(_Gap, lambda gap: tensors[places[id(gap)]]).run()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from tensors_in(each)


def with_results(result: Any, tensors: Iterator[Tensor]) -> Any:
    """A function's result, around other tensors."""
    if isinstance(result, Tensor):
        return next(tensors)
    if isinstance(result, tuple | list):
        return getattr(type(result), "_make", type(result))([with_results(each, tensors) for each in result])
    return result
