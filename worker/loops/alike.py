"""The values of a turn that have no samples in them, and so must be the same in every share. The server compares them.

Python can give such a value something of the share's own, such as its size, where following does not see it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from paramserver.core.cutting import Term
from paramserver.protocol.tensors import internals
from paramserver.shares.following.sites import Locator
from paramserver.shares.following.tags import UNTAGGED, Tags
from paramserver.shares.following.torch_calls import TorchCall
from paramserver.shares.tolerance import figure
from paramserver.shares.watch import is_dense

_ROUNDING = 1e-4


class Alike:
    def __init__(self, model: nn.Module, samples: int, locator: Locator) -> None:
        self.terms: dict[str, Term] = {}
        self.left_torch = False
        """Python has read the share's samples, as for class weights that NumPy counts."""
        self._model, self._samples, self._locator = model, samples, locator
        self._buffers = {internals.storage_of(each) for each in model.buffers() if is_dense(each)}
        self._of_weights = Tags()
        self._figures: list[tuple[str, float]] = []

    def is_a_buffer(self, tensor: Tensor) -> bool:
        return is_dense(tensor) and internals.storage_of(tensor) in self._buffers

    def is_merged(self, buffer: Tensor) -> bool:
        """One that is not persistent is each process's own."""
        with internals.no_function_modes():
            kept = [each for each in self._model.state_dict().values() if isinstance(each, Tensor) and is_dense(each)]
            return internals.storage_of(buffer) in map(internals.storage_of, kept)

    def made(self, call: TorchCall, result: Any) -> None:
        """From operands that have no tag."""
        if isinstance(result, Tensor):
            self._of_weights.set(result, all(map(self._is_of_weights, call.tensors or [result])))
            if self.left_torch:
                strangers = [each for each in call.tensors if self._of_weights.get(each) is UNTAGGED]
                self.used(call, [result] if call.from_data else strangers)

    def used(self, call: TorchCall, tensors: Iterable[Tensor]) -> None:
        """Tensors that Python may have made from what it read."""
        for tensor in tensors:
            if type(tensor) is Tensor and not tensor.requires_grad and tensor.shape[:1] != (self._samples,):
                self._figures.append((self._locator.describe(call.name), figure(tensor)))

    def backward(self) -> None:
        """What Python makes after the last one is only reported."""
        while self._figures:
            self._note(*self._figures.pop(0), by_size=False)

    def added(self, call: TorchCall, tensor: Tensor, total: Tensor) -> None:
        """To the loss. A penalty on the weights counts by its value times its factor there."""
        if tensor.requires_grad and total.requires_grad and self._is_of_weights(tensor):
            where, value = self._locator.describe(call.name), float(tensor.detach().abs().sum())
            rounding = max(_ROUNDING, 4 * torch.finfo(tensor.dtype).eps)

            def note(gradient: Tensor) -> None:
                self._note(where, value * float(gradient.detach().abs().mean()), by_size=True, rounding=rounding)

            total.register_hook(note)

    def counted(self, call: TorchCall) -> None:
        """Numbers go into a buffer. A one counts steps, and any other may count samples."""
        if (amount := sum(map(abs, call.numbers))) not in (0, 1) and not call.name.endswith("_norm"):
            self._note(self._locator.describe(call.name), amount, by_size=amount % self._samples == 0)

    def _is_of_weights(self, tensor: Tensor) -> bool:
        """For certain. A tensor with no tag may still come from compiled code, or from a batch that is some object."""
        if (known := self._of_weights.get(tensor)) is not UNTAGGED:
            return bool(known)
        is_a_number = tensor.numel() == 1 and not tensor.requires_grad
        return isinstance(tensor, nn.Parameter) or is_a_number or self.is_a_buffer(tensor)

    def _note(self, where: str, value: float, *, by_size: bool, rounding: float = _ROUNDING) -> None:
        """If it could be `by_size`, shares of one size do not show that it is alike."""
        earlier = self.terms[where].factor if where in self.terms else 0.0
        self.terms[where] = Term(where, earlier + value, rounding, not by_size, is_constant=True)
