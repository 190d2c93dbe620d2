"""A run directory's earlier runs. A start that does not resume moves the files that it finds into `earlier-N`.

Files pass through one more folder on their way. That folder and the directory together always hold one whole run, so
a process that is killed meanwhile loses nothing.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from paramserver.monitor import curves, lines, metrics, record
from paramserver.protocol import system
from paramserver.protocol.errors import Error

FILES = (record.NAME, lines.NAME, curves.SUMMARY)

_MOVING = "earlier.moving"
_NAME = re.compile(r"earlier-([0-9]+)")


def number(folder: Path) -> int:
    """0 for a folder that is not an earlier run's."""
    return int(found[1]) if (found := _NAME.fullmatch(folder.name)) else 0


def folders(directory: Path) -> list[Path]:
    """Oldest first."""
    try:
        return sorted(filter(number, directory.glob("earlier-*")), key=number)
    except OSError:
        return []


def make_room(directory: Path, version: int, *, resumable: bool) -> Path | None:
    """Leave in place only the run that a start at `version` goes on with. Returns where another has been put.

    That run need not be the latest: a script may have failed since, before its `join` could resume.
    """
    with _explained(directory):
        _move_in(directory)
        places = [directory, *reversed(folders(directory))] if version else []
        own = next((place for place in places if _has_run(place) and _is_resumable(place) == resumable), None)
        aside = _set_aside(directory) if own != directory and _has_run(directory) else None
    if own and own != directory:
        bring_back(own)
    return aside


def bring_back(folder: Path) -> None:
    """Into a directory that holds no run."""
    with _explained(folder.parent):
        system.replace(folder, folder.with_name(_MOVING))
        _move_in(folder.parent)


def _has_run(folder: Path) -> bool:
    return (folder / record.NAME).exists() or (folder / lines.NAME).exists()


def _is_resumable(folder: Path) -> bool:
    with contextlib.suppress(record.DamagedRecord):
        if found := record.read(folder):
            return found.resumable
    return True


def _set_aside(directory: Path) -> Path:
    aside = directory / f"earlier-{max(map(number, folders(directory)), default=0) + 1}"
    (moving := directory / _MOVING).mkdir(exist_ok=True)
    _move(directory, moving)
    system.replace(moving, aside)
    return aside


def _move_in(directory: Path) -> None:
    if (moving := directory / _MOVING).exists():
        _move(moving, directory)
        # A user may keep files of their own in it.
        with contextlib.suppress(OSError):
            moving.rmdir()


def _move(source: Path, target: Path) -> None:
    for name in FILES:
        with contextlib.suppress(FileNotFoundError):
            system.replace(source / name, target / name)
    # On Windows a TensorBoard that is open holds on to it, which must not stop training.
    with contextlib.suppress(OSError):
        (source / metrics.BOARD).rename(target / metrics.BOARD)


@contextlib.contextmanager
def _explained(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot move an earlier run's files within {directory} ({error.strerror}). Close any program that has "
            "them open, or choose another --run-dir."
        ) from None
