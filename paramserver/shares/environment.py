"""The environment variables that a target reads. Those that are the script's business travel with each call."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from paramserver.shares import packages
from paramserver.shares.doubt import Doubt

Variables = Mapping[str, str | None]

READ_BY_NAME = 'Read each variable that it needs by its name, as in os.environ["NAME"].'

_AT_START = dict(os.environ)
_PLUMBING = ("os", "collections.abc", "_collections_abc")


class _Reading(threading.local):
    given: Variables | None = None
    read: set[str]
    sweepers: set[CodeType]
    """The code that goes through all variables, and so asks for none of them."""


_reading = _Reading()


def _reader() -> CodeType:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return frame.f_code


def _is_the_scripts(name: str, reader: CodeType) -> bool:
    """What an installed package reads, such as a path or a token, is each machine's own unless the script set it."""
    if reader in _reading.sweepers:
        return False
    return not packages.is_installed_file(reader.co_filename) or _value(name) != _AT_START.get(name)


def is_copy(mapping: Mapping[Any, Any]) -> bool:
    """Whether it has most of this process's variables."""
    return 2 * len(mapping) > len(_AT_START) > 1 and 2 * sum(name in mapping for name in _AT_START) > len(_AT_START)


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
            if _is_the_scripts(name, _reader()):
                _reading.read.add(name)
        return super().__getitem__(name)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        if _reading.given is not None:
            if not packages.is_installed_file((reader := _reader()).co_filename):
                raise Doubt("it reads the whole environment, which is never sent", READ_BY_NAME)
            _reading.sweepers.add(reader)
        return super().__iter__()


@contextlib.contextmanager
def watched(given: Variables) -> Iterator[set[str]]:
    """Within it this thread reads `given` first. Yields a set that gets the other variables that should be there."""
    os.environ.__class__ = _Watched
    _reading.given, _reading.read, _reading.sweepers = given, set(), set()
    try:
        yield _reading.read
    finally:
        _reading.given = None
