"""Notices what a script does in its loop that the server never hears of, and that would train silently wrong.

A digest costs a pass over a tensor, so most are taken only the 1st, 2nd, 4th, 8th time and so on: a loop that does
such a thing does it again and again.
"""

import gc
import weakref
from collections.abc import Iterable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paramserver.protocol.errors import UsageError
from paramserver.protocol.messages import Hyperparameters
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.tensors.optimizers import Optimizers

Found = TypeVar("Found")


def living(*bases: type[Found]) -> list[Found]:
    """Neither an optimizer nor a model knows what was built on it, so the only way to find out is to look."""
    kinds, unvisited = set(), list(bases)
    while unvisited:
        kinds.add(each := unvisited.pop())
        unvisited += each.__subclasses__()
    # Every instance refers to its class.
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """Changes with every write, except one in place through `.data`."""
    return tensor._version, tensor.data_ptr()


class WeightWatch:
    """Refuses edits to a worker's copy of the weights."""

    def __init__(self, model: ModelTensors) -> None:
        self._model = model
        self._writes = 0
        self._stamps: dict[int, tuple[int, int]] = {}
        self._digests: dict[int, bytes] = {}
        self._restored: set[int] = set()
        """Written by the script and left as they were, as when it perturbs weights for a second gradient."""

    def written(self, held: Iterable[int], changed: Iterable[int]) -> None:
        """The run itself has just set the `changed` tensors. From here on the `held` ones must stay as they are."""
        self._writes += 1
        self._stamps = {index: _stamp(self._model[index]) for index in held}
        for index in changed:
            self._digests.pop(index, None)
        for index in (self._stamps.keys() if self._thorough else self._restored) - self._digests.keys():
            self._digests[index] = buckets.digest(self._model[index])

    @property
    def _thorough(self) -> bool:
        return self._writes.bit_count() == 1

    def check(self, *, last: bool = False) -> None:
        stamps, self._stamps = self._stamps, {}
        if stamps and self._thorough:
            self._model.check_unchanged()
        for index, stamp in stamps.items():
            touched = _stamp(tensor := self._model[index]) != stamp
            looks = index in self._digests and (touched or last or self._thorough)
            if buckets.digest(tensor) != self._digests[index] if looks else touched:
                raise UsageError(
                    f"The loop changed {self._model.manifest[index].name} on a worker, where the server's weights "
                    "replace it. Clamp, mask or average weights in optimizer.register_step_post_hook(...), which "
                    "runs wherever the optimizer steps, and give join() every optimizer."
                )
            if touched:
                self._restored.add(index)
        if last:
            self._digests = {}


class GradientWatch:
    """Tells when a script clips or otherwise changes the gradient of a share, which is not that of the batch."""

    def __init__(self, model: ModelTensors) -> None:
        self._model = model
        self._turns = 0
        self._hooks: list[RemovableHandle] = []
        self._after_backward: dict[int, tuple[int, bytes]] = {}
        self._remarked = False

    def begin_turn(self) -> None:
        self.unhook()
        self._turns += 1
        if self._turns.bit_count() == 1 and not self._remarked:
            self._hooks = [
                self._model[index].register_post_accumulate_grad_hook(partial(self._note, index))
                for index in self._model.parameters
                if self._model[index].requires_grad
            ]

    def _note(self, index: int, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._after_backward[index] = self._mark(parameter.grad)

    @staticmethod
    def _mark(gradient: Tensor) -> tuple[int, bytes]:
        # Clipping writes even when it changes nothing, so the version shows it before the values do.
        return gradient._version, buckets.digest(gradient._values() if gradient.is_sparse else gradient)

    def unhook(self) -> dict[int, tuple[int, bytes]]:
        while self._hooks:
            self._hooks.pop().remove()
        marks, self._after_backward = self._after_backward, {}
        return marks

    def end_turn(self) -> str | None:
        for index, mark in self.unhook().items():
            parameter = self._model[index]
            hooked = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
            if hooked or (parameter.grad is not None and self._mark(parameter.grad) != mark):
                self._remarked = True
                return (
                    f"{'A hook sees' if hooked else 'The loop changes'} the gradient of "
                    f"{self._model.manifest[index].name} for each share, before shares are averaged. Masking or "
                    "scaling by a constant comes out the same, but clipping does not. Use join(..., clip_norm=...), "
                    "or change the averaged gradient in optimizer.register_step_pre_hook(...)."
                )
        return None


class SettingsWatch:
    """Tells when a worker's loop changes the optimizer's settings."""

    def __init__(self, optimizers: Optimizers | None) -> None:
        self._optimizers = optimizers
        self._before: Hyperparameters | None = None
        self._remarked = False

    def adopted(self) -> None:
        if self._optimizers and not self._remarked:
            self._before = self._optimizers.hyperparameters()

    def check(self) -> str | None:
        before, self._before = self._before, None
        if before is None or not self._optimizers:
            return None
        now = self._optimizers.hyperparameters()
        if len(now) == len(before) and all(new.items() <= old.items() for new, old in zip(now, before, strict=True)):
            return None
        self._remarked = True
        return (
            "The loop changes the optimizer's settings on a worker, and the server's are the ones that count. Pass a "
            "per-step scheduler as join(..., step_scheduler=...), and do not step it yourself."
        )


class OutsiderWatch:
    """Tells when a worker's loop changes parameters that are not the model's, such as a moving average of it."""

    def __init__(self, model: ModelTensors) -> None:
        self._model = model
        self._outsiders: list[weakref.ref[nn.Parameter]] | None = None
        self._digests: list[tuple[nn.Parameter, bytes]] = []
        self._turns = 0

    def enter_loop(self) -> None:
        if self._outsiders is None:
            found = (each for each in living(nn.Parameter) if self._model.index_of(each) is None)
            self._outsiders = [weakref.ref(each) for each in found]

    def begin_turn(self) -> None:
        self._turns += 1
        if self._outsiders and self._turns.bit_count() == 1:
            # A lazy or quantized parameter is of a subclass, and need not have values to read.
            plain = [each for ref in self._outsiders if type(each := ref()) is nn.Parameter and not each.is_meta]
            self._digests = [(each, buckets.digest(each)) for each in plain if each.layout is torch.strided]

    def check(self) -> str | None:
        before, self._digests = self._digests, []
        for parameter, digest in before:
            if buckets.digest(parameter) != digest:
                self._outsiders = []
                return (
                    f"The loop changes a parameter of shape {tuple(parameter.shape)} that is not in the model, so "
                    "only this worker's copy changes. Put a moving average, a target network or a second network in "
                    "one nn.ModuleDict with the model. Then give join() its optimizer, or update it in "
                    "optimizer.register_step_post_hook(...)."
                )
        return None
