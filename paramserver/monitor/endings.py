"""How a script ended, in the words of its record."""

import dis
import inspect
import signal
import sys
import threading

from paramserver.monitor import console
from paramserver.protocol.errors import Error

KILLED = "Its process ended without a word: it was killed, ran out of memory, or the machine went down."


class ScriptFrame:
    """Python shows an exit handler neither a SystemExit nor its status. Only the script's frame tells of one."""

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame and not (frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"):
            frame = frame.f_back
        self._frame = frame

    def exited_at(self) -> str | None:
        """Only an exit handler gets an answer. What is raised in a notebook's cell ends nothing."""
        if not (frame := self._frame) or threading.main_thread().is_alive() or hasattr(sys, "ps1"):
            return None
        code = frame.f_code
        returned = dis.opname[code.co_code[frame.f_lasti]].startswith("RETURN")
        return None if returned else f"{code.co_filename}, line {frame.f_lineno}"


def of(error: BaseException | None, script: ScriptFrame) -> tuple[str, str]:
    """The state, and the reason."""
    match error:
        case None if place := script.exited_at():
            hidden = "Python does not tell with which status, unless the script is started by `paramserver`."
            return "exited", f"The script called exit, from {place}. {hidden}"
        case None | SystemExit(code=None | 0):
            return "finished", "The script ran to its end."
        case KeyboardInterrupt():
            return "stopped", "It was interrupted."
        case SystemExit(code=int(code)) if code - 128 in set(signal.Signals):
            return "stopped", f"It was told to stop, by {signal.Signals(code - 128).name}."
        case SystemExit(code=int(code)):
            return "failed", f"The script exited with status {code}."
        case Error() | SystemExit():
            return "failed", str(error)
    what = f"{type(error).__name__}: {error}".removesuffix(": ")
    return "failed", f"{console.users_line(error)}{what}"
