"""Copies of Python values that torch.load can read back without running any code."""

from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramserver.protocol.errors import UsageError
from paramserver.protocol.transport.memory import allocate
from paramserver.protocol.transport.transfers import WINDOW

_TYPE = "paramserver type"


def to_plain(value: Any, where: str, *, copy_tensors: bool = True) -> Any:
    """`where` names the value for an error."""

    def each(item: Any, key: object) -> Any:
        return to_plain(item, f"{where}[{key!r}]", copy_tensors=copy_tensors)

    match value:
        case np.generic():
            return value.item()
        case None | torch.dtype() | torch.device():
            return value
        case _ if type(value) in (bool, int, float, complex, str):
            return value
        case Tensor():
            return _copy(value.detach()) if copy_tensors else value.detach()
        case Counter():
            return Counter({each(key, key): count for key, count in value.items()})
        case Mapping():
            return {each(key, key): each(item, key) for key, item in value.items()}
        case list() | tuple():
            items = [item if type(item) is int else each(item, at) for at, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        case np.ndarray() if value.dtype.kind == "u":
            # torch's support for unsigned integers wider than a byte is partial, and NumPy's random state has them.
            return {_TYPE: "unsigned", "value": torch.from_numpy(value.astype(f"i{value.itemsize}"))}
        case np.ndarray() if value.dtype.kind in "bifc":
            return {_TYPE: "ndarray", "value": torch.from_numpy(value.copy())}
        case deque():
            return {_TYPE: "deque", "value": each(list(value), ...), "maxlen": value.maxlen}
        case set():
            return {_TYPE: "set", "value": each(list(value), ...)}
        case bytes():
            return {_TYPE: "bytes", "value": value.hex()}
        case PurePath():
            return {_TYPE: "path", "value": value.as_posix()}
    raise UsageError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Use numbers, strings, tensors, arrays "
        "and lists or dicts of those, or give it state_dict() and load_state_dict()."
    )


def _copy(tensor: Tensor) -> Tensor:
    """A large one's memory goes back to the system as soon as the checkpoint is written."""
    if (
        tensor.layout is not torch.strided
        or tensor.is_quantized
        or tensor.nbytes <= WINDOW
        or not tensor.is_contiguous()
    ):
        return tensor.to("cpu", copy=True)
    return torch.frombuffer(allocate(tensor.nbytes), dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def from_plain(value: Any) -> Any:
    """The value again, sharing no memory with the file."""
    match value:
        case Tensor():
            return value.clone()
        case Counter():
            return Counter(value)
        case list() | tuple():
            return type(value)(map(from_plain, value))
        case dict() if _TYPE not in value:
            return {key: from_plain(item) for key, item in value.items()}
        case dict():
            inner = from_plain(value["value"])
            if value[_TYPE] == "deque":
                return deque(inner, value["maxlen"])
            if value[_TYPE] == "unsigned":
                return inner.numpy().view(f"u{inner.itemsize}")
            makers: dict[str, Any] = {"ndarray": Tensor.numpy, "set": set, "bytes": bytes.fromhex, "path": Path}
            return makers[value[_TYPE]](inner)
    return value


def restored(current: Any, saved: Any) -> Any:
    """`saved`, put into `current` where that is a container, since the script may hold it under another name."""
    if isinstance(current, Tensor) and isinstance(saved, Tensor):
        if current.shape != saved.shape or current.dtype != saved.dtype:
            return saved.to(current.device)
        current.detach().copy_(saved)
    elif isinstance(current, np.ndarray) and isinstance(saved, np.ndarray) and current.shape == saved.shape:
        current[...] = saved
    elif isinstance(current, dict) and isinstance(saved, dict):
        merged = {key: restored(current.get(key), item) for key, item in saved.items()}
        current.clear()
        dict.update(current, merged) if isinstance(current, Counter) else current.update(merged)
    elif isinstance(current, list | deque | set) and type(current) is type(saved):
        current.clear()
        current.update(saved) if isinstance(current, set) else current.extend(saved)
    else:
        return saved
    return current
