"""A torch function mode that starts and stops in the middle of a script, not with a block of it."""

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode


class BackgroundMode(TorchFunctionMode):
    active = False

    def start(self) -> None:
        """Below the script's own modes, since it may be inside a `with` that ends before this does."""
        self.active = True
        modes = _get_current_function_mode_stack()
        # Except that of set_default_device, which torch expects at the very bottom.
        bottom = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        above = [_pop_mode() for mode in modes if mode is not bottom]
        for mode in (self, *reversed(above)):
            _push_mode(mode)

    def stop(self) -> None:
        if self.active:
            self.active = False
            modes = [_pop_mode() for _ in _get_current_function_mode_stack()]
            for mode in reversed(modes):
                if mode is not self:
                    _push_mode(mode)
