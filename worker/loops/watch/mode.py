"""A torch function mode that starts and stops in the middle of a script, not with a block of it."""

from torch.overrides import TorchFunctionMode

from paramserver.protocol.tensors import internals


class BackgroundMode(TorchFunctionMode):
    active = False

    def start(self) -> None:
        """Below the script's own modes, since it may be inside a `with` that ends before this does."""
        self.active = True
        modes = internals.function_modes()
        # Except that of set_default_device, which torch expects at the very bottom.
        bottom = internals.default_device_mode()
        above = [internals.pop_function_mode() for mode in modes if mode is not bottom]
        for mode in (self, *reversed(above)):
            internals.push_function_mode(mode)

    def stop(self) -> None:
        if self.active:
            self.active = False
            modes = [internals.pop_function_mode() for _ in internals.function_modes()]
            for mode in reversed(modes):
                if mode is not self:
                    internals.push_function_mode(mode)
