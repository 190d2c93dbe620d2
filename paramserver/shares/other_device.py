"""Runs code that was written for the server's kind of device on a worker that has another kind."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paramserver.shares import trees
from paramserver.shares.following.torch_calls import classify

_MIXED = re.compile(r"same device|[Ee]xpected .*device|but found .*devices|should be the same")
_WANTS_THE_CPU = re.compile(r"CPU int64 tensor|Use Tensor\.cpu\(\)")
_LOOKS_UP = frozenset({"__getitem__", "index_select"})


class OtherDevice(TorchFunctionMode):
    """What names the server's accelerator gets the worker's device. What was made on the CPU moves where it is needed.

    It is not made on the device in the first place, so that the CPU's random numbers stay those of the server.
    """

    def __init__(self, servers: str, device: torch.device) -> None:
        super().__init__()
        self._servers, self._device = servers, device

    def _named(self, value: Any) -> Any:
        is_device = type(value) is torch.device or (type(value) is str and re.fullmatch(r"[a-z]+(:\d+)?", value))
        return self._device if is_device and str(value).partition(":")[0] == self._servers else value

    def _moved(self, value: Any) -> Any:
        return value.to(self._device) if isinstance(value, Tensor) and value.is_cpu else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._servers != "cpu":
            if name == self._servers:
                return args[0].to(self._device)
            args = tuple(map(self._named, args)) if name == "to" else args
            kwargs = kwargs | {"device": self._named(kwargs["device"])} if "device" in kwargs else kwargs
            return func(*args, **kwargs)
        try:
            return func(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            written = kwargs.get("out", args[0] if classify(func).writes else None)
            if _WANTS_THE_CPU.search(str(error)):
                move = _lengths_to_cpu if args[1:] else _to_cpu
            elif _MIXED.search(str(error)):
                # A copy of the tensor that is written to would take the result with it.
                # And rows are looked up where their table is, since that may be a whole data set.
                anchor = args[0] if name in _LOOKS_UP else written
                move = _to_cpu if isinstance(anchor, Tensor) and anchor.is_cpu else self._moved
            else:
                raise
        args, kwargs = trees.mapped((args, kwargs), move)
        result = func(*args, **kwargs)
        return self._moved(result) if name in _LOOKS_UP else result


def _to_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def _lengths_to_cpu(value: Any) -> Any:
    return _to_cpu(value) if isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point() else value
