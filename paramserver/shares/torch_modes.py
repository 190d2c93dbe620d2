"""The settings of torch that travel with a call."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Modes(NamedTuple):
    gradients: bool
    inference: bool
    autocast: torch.dtype | None
    """On the device that computes, whichever kind that is."""
    default_dtype: torch.dtype

    @classmethod
    def now(cls, device: torch.device) -> "Modes":
        kind = device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, torch.get_default_dtype())

    @contextlib.contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        now = Modes.now(device)
        if self == now:
            with torch.set_grad_enabled(self.gradients):
                yield
            return
        with contextlib.ExitStack() as stack:
            if self.inference != now.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            if self.autocast != now.autocast:
                stack.enter_context(torch.autocast(device.type, self.autocast, enabled=self.autocast is not None))
            if self.default_dtype != now.default_dtype:
                stack.callback(torch.set_default_dtype, now.default_dtype)
                torch.set_default_dtype(self.default_dtype)
            yield
