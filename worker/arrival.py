"""Lets forward start while later weights are still arriving: each operation waits for the tensors that it reads."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paramserver.protocol.messages import Answer
from paramserver.protocol.tensors import internals
from paramserver.shares.following import exchange
from paramserver.shares.following.exchange import Summaries

_RAW_READS = {"numpy", "tolist", "__array__", "__dlpack__", "__repr__"}
"""What reaches a tensor's memory without an operation. Asking for its address does not yet."""


def _memory(tensor: Tensor) -> int:
    """Views of one tensor have the same. A tensor with no memory of its own, such as a sparse one, has 0."""
    try:
        with internals.no_function_modes():
            return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0


class Arrival:
    def __init__(self, arriving: Mapping[int, Tensor], load_next: Callable[[], list[int]]) -> None:
        """`load_next` waits for the next bucket, and returns the keys that it wrote."""
        self.unread = {memory: key for key, tensor in arriving.items() if (memory := _memory(tensor))}
        """What no operation was seen to read. If anything did read it, it may have read it too early."""
        self._pending, self._load_next = set(arriving), load_next

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _Operations(self), _RawReads(self):
            yield

    def wait_for(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if (key := self.unread.pop(_memory(value), None)) in self._pending:
                self._load(key)
        elif isinstance(value, list | tuple):
            for each in value:
                self.wait_for(each)

    def _load(self, key: int | None) -> None:
        # The target's own modes must not take the loading for something that the target does.
        with internals.no_function_modes(), internals.no_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
            while key in self._pending:
                self._pending.difference_update(self._load_next())


class Recorded:
    """The exchanges of a forward that may have to be computed again, when the other shares have gone on."""

    def __init__(self, gather: exchange.Gather) -> None:
        self._gather = gather
        self._log: deque[tuple[bytes, tuple[Summaries, int]]] = deque()

    def __call__(self, number: int, own: Summaries) -> tuple[Summaries, int]:
        self._log.append((exchange.encoded(own), self._gather(number, own)))
        return self._log[-1][1]

    def again(self, answer: Answer, number: int, own: Summaries) -> tuple[Summaries, int]:
        if self._log and (logged := self._log.popleft())[0] == exchange.encoded(own):
            return logged[1]
        # The others were sent what came from a weight that had not arrived, so nothing of this phase may count.
        answer.alone = True
        return own, 0


class _Operations(internals.DispatchMode):
    def __init__(self, arrival: Arrival) -> None:
        super().__init__()
        self._arrival = arrival

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._arrival.unread:
            self._arrival.wait_for([*args, *kwargs.values()])
        # A function mode would see operations here that it does not see on the server.
        with internals.no_function_modes():
            return func(*args, **kwargs)


class _RawReads(TorchFunctionMode):
    def __init__(self, arrival: Arrival) -> None:
        super().__init__()
        self._arrival = arrival

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _RAW_READS:
            self._arrival.wait_for(args)
        return func(*args, **(kwargs or {}))
