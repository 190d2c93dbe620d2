"""Keeps a bar on the terminal's last line, out of the way of whatever else is printed."""

import contextlib
import os
import sys
from typing import Any, TextIO

from paramserver.protocol import system

_ERASE = "\r\x1b[K"


class _AboveBar:
    """A stream that erases the bar before it begins a line."""

    mid_line = False
    """For both streams, which share the cursor."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        if text:
            self.stream.write(text if _AboveBar.mid_line else _ERASE + text)
            _AboveBar.mid_line = not text.endswith("\n")
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("stream"), name)


def make_room_for_bar() -> bool:
    """False if standard error cannot show one. Each process that prints to the terminal calls this."""
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        return False
    system.obey_escape_codes()
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream.isatty() and not isinstance(stream, _AboveBar):
            setattr(sys, name, _AboveBar(stream))
    return True


def draw_bar(text: str) -> None:
    """A line that the script has begun, such as a bar of its own, is left as it is."""
    if isinstance(sys.stderr, _AboveBar) and not _AboveBar.mid_line:
        # A terminal that has been closed must not stop the run.
        with contextlib.suppress(OSError):
            sys.stderr.stream.write(f"{_ERASE}{text}\r")
            sys.stderr.stream.flush()
