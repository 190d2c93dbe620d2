"""Lets Ctrl-C and SIGTERM stop a script only where the training state is whole."""

import signal
import threading
from types import FrameType
from typing import Any


class Terminated(SystemExit):
    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class Interrupts:
    """Inside `with`, a signal is held until the end. A second one is not held."""

    def __init__(self, *, active: bool) -> None:
        self.terminated = False
        self.whole = True
        """False once something has broken out of a `with`."""
        self._holding = False
        self._held: BaseException | None = None
        self._replaced: dict[int, Any] = {}
        if active and threading.current_thread() is threading.main_thread():
            # A script's own handlers stay.
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._replaced[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.terminated |= number == signal.SIGTERM
        stop = Terminated() if number == signal.SIGTERM else KeyboardInterrupt()
        if not self._holding or self._held:
            self._held = None
            raise stop
        self._held = stop

    def __enter__(self) -> None:
        self._holding = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._holding = False
        held, self._held = self._held, None
        if error:
            self.whole = False
        elif held:
            raise held

    def release(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._replaced.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler)
