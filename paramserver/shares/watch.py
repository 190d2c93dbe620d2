"""Stops a torch call that would change anything but a buffer, before it does.

Version counters would not do: `.data` and BatchNorm write without raising them, and a write cannot be taken back.
"""

import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.shares.doubt import Doubt, Feasible, side_effect

_STATISTICS = ("batch_norm", "instance_norm")
SPECIAL = frozenset(
    {
        *("backward", "register_hook", "retain_grad", "register_post_accumulate_grad_hook", "get grad"),
        *("requires_grad_", "set requires_grad", "numpy", "__array__", "embedding", "embedding_bag"),
        *(internals.NESTED_FAST_PATH, *_STATISTICS),
    }
)
BACKWARD_HOOKS = Feasible("Register it outside the target, on a parameter or an output.")


class Saved(NamedTuple):
    tensor: Tensor
    memory: Tensor
    """Where its values were, since `.data = ...` moves them."""
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor, device: str | None = None) -> "Saved":
        return cls(tensor, tensor.data, tensor.detach().to(device or tensor.device, copy=True))

    def differs(self) -> bool:
        now = self.tensor.detach().to(self.values.device)
        if now.dtype != self.values.dtype or now.shape != self.values.shape:
            return True
        if torch.equal(now, self.values):
            return False
        # Only a tensor with a NaN differs from itself.
        return torch.equal(now, now) or not torch.allclose(now, self.values, 0, 0, equal_nan=True)

    def restore(self) -> None:
        """It raises no version counter, so a graph that saved the tensor can still go backward."""
        with torch.inference_mode(self.memory.is_inference()):
            if not self.tensor.is_set_to(self.memory):
                self.tensor.data = self.memory
            self.memory.copy_(self.values)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, with memory that can be read."""
    usual = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return usual and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def extent(tensor: Tensor) -> tuple[int, int]:
    """Its first address, and the one after its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return start, start + (last + 1) * tensor.element_size() if tensor.numel() else start


def _in_module_to() -> bool:
    """`Module.to` looks at each `.grad` only to convert it. If it converts anything, its write is seen before that."""
    return any(frame.f_code is internals.MODULE_TO for frame, _ in traceback.walk_stack(sys._getframe()))


class Watch:
    def __init__(
        self, tensors: Sequence[tuple[Tensor, str]], buffers: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        self._tensors, self._inputs = tensors, inputs
        self._buffers = set(map(id, buffers))
        self._by_storage: dict[int, list[tuple[Tensor, str]]] | None = None
        self.saved: dict[int, Saved] = {}
        self.made_differentiable: list[int] = []
        """The inputs on which the target called `requires_grad_`."""

    def save(self, tensor: Tensor) -> None:
        if id(tensor) not in self.saved:
            self.saved[id(tensor)] = Saved.of(tensor)

    def inspect(self, name: str, args: Any, kwargs: Any) -> None:
        first: Any = args[0] if args else next(iter(kwargs.values()), None)
        if name == "backward":
            raise Doubt("it calls backward", "Return the loss, and call backward outside the target.")
        elif name in ("register_hook", "retain_grad", "register_post_accumulate_grad_hook"):
            raise Doubt(f"it sets a backward hook, with {name}", BACKWARD_HOOKS)
        elif name == "set data" and first.dtype == args[1].dtype and first.is_set_to(args[1]):
            pass
        elif name == "get grad":
            for _, held in () if _in_module_to() else self._overlapping(first):
                raise Doubt(f"it reads {held}.grad, which only the server has", "Pass it as an argument.")
        elif name in ("requires_grad_", "set requires_grad"):
            self._set_requires_grad(first, args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
        elif name in ("numpy", "__array__"):
            for tensor, _ in self._overlapping(first):
                self.save(tensor)
        elif name in _STATISTICS:
            given = [each for each in (*args[1:], *kwargs.values()) if isinstance(each, Tensor)]
            for tensor, _ in self._overlapping([t for t in given if not (t.requires_grad or id(t) in self.saved)]):
                if not tensor.requires_grad:
                    self.save(tensor)
        elif name in ("embedding", "embedding_bag"):
            if kwargs.get("max_norm") is not None:
                self._write(args[1])
            if kwargs.get("scale_grad_by_freq") and torch.is_grad_enabled() and args[1].requires_grad:
                raise Doubt("an embedding has scale_grad_by_freq, which counts over the whole batch", "Drop it.")
        elif name == internals.NESTED_FAST_PATH:
            # That fast path gives padded places other values than the usual one, and any torch mode turns it off.
            if not torch.is_grad_enabled():
                cause = "nn.TransformerEncoder evaluates padded batches with nested tensors"
                raise Doubt(cause, Feasible("Make it with enable_nested_tensor=False."))
        else:
            self._write(first if kwargs.get("out") is None else kwargs["out"])

    def _set_requires_grad(self, tensor: Tensor, wanted: bool) -> None:
        if tensor.requires_grad == wanted:
            return
        if wanted and (indices := [index for index, each in enumerate(self._inputs) if each is tensor]):
            self.made_differentiable += indices
            return
        for each, name in self._tensors:
            if each is tensor:
                raise side_effect(f"{name}.requires_grad")

    def _write(self, written: Any) -> None:
        if id(written) in self._buffers and id(written) in self.saved:
            return
        found = self._overlapping(written)
        if found and not any(id(tensor) in self._buffers for tensor, _ in found):
            raise side_effect(found[0][1])
        for tensor, _ in found:
            self.save(tensor)

    def _overlapping(self, written: Any) -> list[tuple[Tensor, str]]:
        if isinstance(written, list | tuple):
            return [found for each in written for found in self._overlapping(each)]
        if not isinstance(written, Tensor) or not is_dense(written):
            return []
        if self._by_storage is None:
            self._by_storage = {}
            for tensor, name in self._tensors:
                if is_dense(tensor):
                    self._by_storage.setdefault(internals.storage_of(tensor), []).append((tensor, name))
        if internals.is_wrapped_by_transform(written):
            return []
        if not (sharing := self._by_storage.get(internals.storage_of(written))):
            return []
        start, end = extent(written)
        return [(t, name) for t, name in sharing if t is written or (extent(t)[0] < end and start < extent(t)[1])]
