"""Tells when a recurrent layer starts a turn from the state that it ended the last one with."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_TURNS = 4
"""A script that carries state does so from its first turns."""


class Recurrence:
    def __init__(self, model: nn.Module) -> None:
        self._layers = [module for module in model.modules() if isinstance(module, nn.RNNBase | nn.RNNCellBase)]
        self._turns = 0
        self._hooks: list[RemovableHandle] = []
        self._ended: dict[nn.Module, Tensor] = {}
        self._carried = False

    def begin_turn(self) -> None:
        self.end_turn()
        self._turns += 1
        earlier, self._ended = self._ended, {}
        if self._turns > _TURNS:
            return

        # No bound method, which a copy of the model would take along.
        def see(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if torch.compiler.is_compiling():
                return
            start, last = _first(args[1] if len(args) > 1 else kwargs.get("hx")), earlier.pop(layer, None)
            if start is not None and last is not None and last.any():
                self._carried |= torch.equal(start, last)
            self._ended[layer] = _first(output[1] if isinstance(layer, nn.RNNBase) else output).detach()

        self._hooks = [layer.register_forward_hook(see, with_kwargs=True) for layer in self._layers]

    def end_turn(self) -> bool:
        while self._hooks:
            self._hooks.pop().remove()
        carried, self._carried = self._carried, False
        return carried


def _first(state: Any) -> Any:
    return state[0] if isinstance(state, tuple | list) else state
