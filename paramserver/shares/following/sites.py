"""A site is a place in the target's code that calls a torch function, with the calls that lead to it.

Its number is the same on every machine that has the same code, whatever its paths and its version of torch.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import xxhash

from paramserver.shares import packages

_DEPTH = 6
"""Frames. Enough to tell apart the callers of a helper such as einops, and few enough that recursion ends."""

_UNSEEN = {"torch", "paramserver", *sys.stdlib_module_names} - {"__main__"}
_codes: dict[int, tuple[CodeType, list[int] | None]] = {}
_lines: dict[int, str] = {}


class Site(NamedTuple):
    """How a site depends on the size of the share. Most do not, and have no entry."""

    powers: tuple[float, ...] = ()
    """For each of its numbers, the power of the size that it is in proportion to."""
    units: tuple[float, ...] | None = None
    """Those numbers for one sample, as long as only one such set has been seen. `seen + len(x)` could hide there."""
    irregular: bool = False
    """Some number changes with the size in no proportion."""
    grows: int | None = None
    """The dimension in which it makes a tensor as large as the share from smaller ones, or from none."""
    ragged: bool = False
    pairs: bool = False
    """Its result grows in several dimensions."""
    looped: bool = False
    """It runs once for each sample."""


Keys = tuple[Any, ...]
SUM = -1


class Knowledge(NamedTuple):
    """What the surveys of a target have found. It travels with each call."""

    sites: Mapping[int, Site] = {}
    guesses: Mapping[int, bool] = {}
    """For each branch that has always gone the same way, that way."""
    outputs: Mapping[Keys, int | None] = {}
    """By the keys that lead to an output: the dimension in which it grows with the share, None, or SUM for a count."""


def _positions(frame: FrameType) -> list[int] | None:
    """For each instruction. Its place in the source stays the same when Python specializes the instruction."""
    code, positions = frame.f_code, None
    if str(frame.f_globals.get("__name__")).partition(".")[0] not in _UNSEEN:
        whole, first = xxhash.xxh64_intdigest(code.co_qualname.encode() + code.co_code), code.co_firstlineno
        positions = [hash((whole, (line or first) - first, a or 0, b or 0)) for line, _, a, b in code.co_positions()]
    if len(_codes) > 8192:
        _codes.clear()
    _codes[id(code)] = code, positions
    return positions


class Locator:
    def __init__(self) -> None:
        self.boundary: FrameType | None = None
        """The frame that called the target."""
        self._frame: FrameType | None = None
        self._callers = 0

    def _visible(self, frame: FrameType | None, boundary: FrameType | None) -> tuple[FrameType | None, int]:
        while frame is not None and frame is not boundary:
            entry = _codes.get(id(frame.f_code))
            if positions := entry[1] if entry else _positions(frame):
                return frame, positions[frame.f_lasti >> 1]
            frame = frame.f_back
        return None, 0

    def here(self, function: int, name: str) -> int:
        frame, position = self._visible(sys._getframe(2), self.boundary)
        if frame is not self._frame:
            self._frame = outer = frame
            self._callers = 0
            for _ in range(_DEPTH - 1):
                outer, caller = self._visible(outer and outer.f_back, self.boundary)
                self._callers = hash((self._callers, caller))
        if (site := hash((self._callers if frame else 0, position, function))) not in _lines:
            _lines[site] = self.describe(name)
        return site

    def describe(self, name: str) -> str:
        """The operation that is running, with its line, and with the script's if that is in an installed package."""
        frame, _ = self._visible(sys._getframe(), None)
        places: list[str] = []
        while frame:
            own = not packages.is_installed_file(frame.f_code.co_filename)
            if "paramserver" in Path(frame.f_code.co_filename).parts[-2:] and frame.f_code.co_name == "<module>":
                break
            if own or not places:
                places.append(f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}")
            frame = None if own else self._visible(frame.f_back, None)[0]
        name = _NAMES.get(name) or f"`{name.removeprefix('get ').removeprefix('set ').strip('_')}`"
        return f"{name} ({', from '.join(places)})" if places else name

    def release(self) -> None:
        self.boundary = self._frame = None


_NAMES = {
    "__getitem__": "indexing",
    "__setitem__": "an assignment by index",
    "__bool__": "a branch",
    "__contains__": "`in`",
}


def operand_of(site: int, place: int) -> int:
    """Stands for where a tensor came from that no torch function was seen to make."""
    if (inner := hash((site, place))) not in _lines:
        _lines[inner] = f"a tensor that is given to {line_of(site)}"
    return inner


def line_of(site: int) -> str:
    return _lines.get(site, "an operation that the server's share does not reach")
