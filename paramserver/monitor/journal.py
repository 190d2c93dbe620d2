"""The latest lines of the log. A run's record begins after its server does, and takes its events from here."""

import itertools
import logging
import time
from collections import deque
from typing import NamedTuple

from paramserver.monitor.console import log

LINES = 200


class JournalEntry(NamedTuple):
    number: int
    time: float
    warning: bool
    text: str


_entries: deque[JournalEntry] = deque(maxlen=LINES)
_numbers = itertools.count()


def mark() -> int:
    """A number below those of all later lines."""
    return next(_numbers)


def since(number: int) -> list[JournalEntry]:
    return [entry for entry in _entries.copy() if entry.number > number]


def _note(line: logging.LogRecord) -> bool:
    if not hasattr(line, "unlisted"):
        _entries.append(JournalEntry(next(_numbers), time.time(), line.levelno >= logging.WARNING, line.getMessage()))
    return True


# A filter sees each line as a handler would, without counting as the program's own logging set-up.
log.addFilter(_note)
