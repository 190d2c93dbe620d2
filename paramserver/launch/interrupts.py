"""Lets a signal stop a script only where the training state is whole, and sees that it does stop it."""

import contextlib
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from paramserver.protocol import system

PATIENCE = 5.0
"""Seconds for which a signal waits for the script's own code."""

POSTPONEMENT = 1.0
"""Seconds for which Ctrl-C waits for the end of a parallel call."""

_AGAIN = 0.02

_signal: Any = importlib.import_module("_signal")
"""`signal` tries to make an enum of each handler, which takes longer than a small call does."""


class Terminated(SystemExit):
    def __init__(self, number: int = signal.SIGTERM) -> None:
        super().__init__(128 + number)


def _signal_after(number: signal.Signals, seconds: float) -> threading.Timer:
    timer = threading.Timer(seconds, system.signal_main_thread, [number])
    timer.daemon = True
    timer.start()
    return timer


@contextlib.contextmanager
def ctrl_c_postponed() -> Iterator[None]:
    """Until the end, or for POSTPONEMENT. A notebook sets its own handler for each cell, so this one cannot stay."""
    handler = _signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[threading.Timer] = []

    def release(frame: FrameType | None) -> None:
        if _signal.getsignal(signal.SIGINT) is hold:
            _signal.signal(signal.SIGINT, handler)
        if held:
            held.pop().cancel()
            handler(signal.SIGINT, frame)

    def hold(_: int, frame: FrameType | None) -> None:
        if held:
            release(frame)
        else:
            held.append(_signal_after(signal.SIGINT, POSTPONEMENT))

    try:
        _signal.signal(signal.SIGINT, hold)
        yield
    finally:
        release(None)


class Interrupts:
    """Inside `with`, a signal is held until the end. A second one is not held."""

    def __init__(self, *, active: bool, as_keyboard_interrupt: bool = False) -> None:
        """`as_keyboard_interrupt` raises that for every signal, where SystemExit would be taken for a target's own."""
        self._as_keyboard_interrupt = as_keyboard_interrupt
        self.terminated = False
        self.received = 0
        self.whole = True
        """False once something has broken out of a `with`."""
        self._depth = 0
        self._in_script = False
        self._held: signal.Signals | None = None
        self._raised: tuple[int, signal.Signals] | None = None
        """The id of the latest exception, and its signal."""
        self._timer: threading.Timer | None = None
        self._process = os.getpid()
        self._replaced: dict[int, Any] = {}
        self._other_hook = sys.unraisablehook
        if active and threading.current_thread() is threading.main_thread():
            # A script's own handlers stay, and so does nohup's choice to ignore a hangup.
            for number in system.stop_signals():
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._replaced[number] = signal.signal(number, self._handle)
            system.signal_when_console_closes()
            sys.unraisablehook = self._unraisable

    def _handle(self, received: int, frame: FrameType | None) -> None:
        number = signal.Signals(received)
        if os.getpid() != self._process:
            # A forked child, such as a loader's process, has no state to keep whole.
            signal.signal(number, self._replaced[number])
            signal.raise_signal(number)
            return
        self.received += 1
        self.terminated |= number != signal.SIGINT
        if self._depth and self._held and number.name in ("SIGHUP", "SIGXCPU"):
            # The system repeats these by itself.
            return
        if self._held or not (self._depth or self._in_script):
            self.whole &= not self._in_script
            self._raise(number)
        self._held = number
        if self._in_script:
            self._send_later(number, PATIENCE)

    def _raise(self, number: signal.Signals) -> None:
        self._held = None
        self._cancel()
        raise self._exception(number)

    def _exception(self, number: signal.Signals) -> BaseException:
        stop = KeyboardInterrupt() if number == signal.SIGINT or self._as_keyboard_interrupt else Terminated(number)
        self._raised = id(stop), number
        return stop

    def _unraisable(self, event: Any) -> None:
        """Python drops what is raised in a `__del__` or a fork hook, and a loader's processes bring many of both."""
        stop = event.exc_value
        if self._raised and self._raised[0] == id(stop) and isinstance(stop, KeyboardInterrupt | Terminated):
            self._send_later(self._raised[1], _AGAIN)
        else:
            self._other_hook(event)

    def _send_later(self, number: signal.Signals, seconds: float) -> None:
        self._cancel()
        self._timer = _signal_after(number, seconds)

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        if error:
            self.whole, self._held = False, None
        elif self._held and self._in_script:
            self._send_later(self._held, PATIENCE)
        elif self._held and not self._depth:
            self._raise(self._held)

    def hold_for_script(self) -> None:
        """Hold signals while the script finishes its turn, but only for PATIENCE."""
        self._in_script = True

    def script_is_back(self) -> None:
        """A held signal is raised by the end of the next `with`."""
        self._in_script = False
        if self._held:
            self._cancel()

    def release(self) -> None:
        self._cancel()
        if sys.unraisablehook == self._unraisable:
            sys.unraisablehook = self._other_hook
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._replaced.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler)
