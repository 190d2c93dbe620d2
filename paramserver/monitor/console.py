"""How the run's log and its errors reach the person who started it."""

import logging
import sys
import sysconfig
import traceback
from pathlib import Path
from types import TracebackType
from typing import TextIO

from paramserver.protocol import errors

log = logging.getLogger("paramserver")

UNLISTED = {"unlisted": True}
"""The `extra` of a log line that stays off the live page, such as one that holds a secret."""

_NOT_THE_USERS = (
    str(Path(__file__).parent.parent),
    str(Path(errors.__file__).parent),
    str(Path(errors.__file__).parent.with_name("worker")),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    "<",
)


class _Stderr(logging.Handler):
    """Standard error as it is now. A progress bar or a notebook may have replaced it since the first run."""

    @property
    def stream(self) -> TextIO:
        return sys.stderr

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def show_log(level: int = logging.INFO) -> None:
    """Print the log, unless the program has set up logging of its own."""
    if log.level == logging.NOTSET:
        log.setLevel(level)
    if not log.hasHandlers():
        handler = _Stderr()
        handler.setFormatter(logging.Formatter("paramserver: %(message)s"))
        log.addHandler(handler)
        log.propagate = False


def users_line(error: BaseException) -> str:
    """The innermost line of the user's own code that led to it, ready to go before a message."""
    frames = traceback.extract_tb(error.__traceback__)
    entry = Path(sysconfig.get_path("scripts"), "paramserver")
    users = [f for f in frames if not f.filename.startswith(_NOT_THE_USERS) and Path(f.filename) != entry]
    return f"{users[-1].filename}, line {users[-1].lineno}: " if users else ""


def show_error(error: errors.Error) -> None:
    """The message and no traceback. For a mistake in the script, also its line."""
    in_script = isinstance(error, errors.UsageError) and not isinstance(error, errors.WorkersMisuse)
    where = users_line(error) if in_script else ""
    print(f"paramserver: error: {where}{error}", file=sys.stderr, flush=True)


_fallback = sys.excepthook


def _hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if isinstance(error, errors.Error):
        show_error(error)
    else:
        _fallback(kind, error, trace)


def plain_errors() -> None:
    """Under plain `python`, show our uncaught errors as the command line would."""
    global _fallback
    if sys.excepthook is not _hook:
        _fallback, sys.excepthook = sys.excepthook, _hook
