"""The environment variables that a target reads. Those that are the script's business travel with each call."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping

from paramserver.shares import packages

Variables = Mapping[str, str | None]

_AT_START = dict(os.environ)
_PLUMBING = ("os", "collections.abc", "_collections_abc")


class _Reading(threading.local):
    given: Variables | None = None
    read: set[str]


_reading = _Reading()


def _is_the_scripts(name: str) -> bool:
    """What an installed package reads, such as a path or a token, is each machine's own unless the script set it."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return not packages.is_installed_file(frame.f_code.co_filename) or _value(name) != _AT_START.get(name)


def _value(name: str) -> str | None:
    try:
        return os._Environ.__getitem__(os.environ, name)
    except KeyError:
        return None


class _Watched(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> str:
        if (given := _reading.given) is not None:
            if name in given:
                if (value := given[name]) is None:
                    raise KeyError(name)
                return value
            if _is_the_scripts(name):
                _reading.read.add(name)
        return super().__getitem__(name)  # type: ignore[no-any-return]


@contextlib.contextmanager
def watched(given: Variables) -> Iterator[set[str]]:
    """Within it this thread reads `given` first. Yields a set that gets the other variables that should be there."""
    os.environ.__class__ = _Watched
    _reading.given, _reading.read = given, set()
    try:
        yield _reading.read
    finally:
        _reading.given = None
