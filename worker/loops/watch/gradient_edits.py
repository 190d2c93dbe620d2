"""What a script does to its gradients that a run cannot do as one process would."""

import gc
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import internals, numerics
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.worker.loops.watch.weight_edits import thorough


def living(*bases: type) -> list[Any]:
    """Neither an optimizer nor a model knows what was built on it, so the only way to find out is to look."""
    kinds, unvisited = set(), list(bases)
    while unvisited:
        kinds.add(each := unvisited.pop())
        unvisited += each.__subclasses__()
    # Every instance refers to its class.
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]


def refuse_scaled(objects: Iterable[Any]) -> None:
    if any(
        isinstance(each, torch.amp.GradScaler) and each.is_enabled() and internals.has_scaled(each) for each in objects
    ):
        raise UsageError(
            "A GradScaler has scaled the loss, and the server would step with the scaled gradients. Drop the scaler, "
            "and use torch.autocast with dtype=torch.bfloat16, which needs none."
        )


class GradientWatch:
    """Tells when a script clips or otherwise changes the gradient of a share, which is not that of the batch."""

    def __init__(self, model: ModelTensors) -> None:
        self._model = model
        self._turns = 0
        self._hooks: list[RemovableHandle] = []
        self._after_backward: dict[int, tuple[int, bytes]] = {}
        self._warned = False

    def begin_turn(self) -> None:
        self.unhook()
        self._turns += 1
        if thorough(self._turns) and not self._warned:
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
        return internals.version(gradient), numerics.digest(
            internals.sparse_values(gradient) if gradient.is_sparse else gradient
        )

    def unhook(self) -> dict[int, tuple[int, bytes]]:
        while self._hooks:
            self._hooks.pop().remove()
        marks, self._after_backward = self._after_backward, {}
        return marks

    def end_turn(self) -> str | None:
        for index, mark in self.unhook().items():
            parameter = self._model[index]
            hooked = bool(internals.gradient_hooks(parameter))
            if hooked or (parameter.grad is not None and self._mark(parameter.grad) != mark):
                self._warned = True
                return (
                    f"{'A hook sees' if hooked else 'The loop changes'} the gradient of "
                    f"{self._model.manifest[index].name} for each share, before shares are averaged. Masking or "
                    "scaling by a constant comes out the same, but clipping does not. Use join(..., clip_norm=...), "
                    "or change the averaged gradient in optimizer.register_step_pre_hook(...)."
                )
        return None
