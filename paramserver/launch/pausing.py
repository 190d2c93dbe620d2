"""`paramserver pause` and `resume`, for the workers that stay, of this user on this machine."""

import contextlib
import platform
import time
from pathlib import Path

import filelock

from paramserver.monitor.formatting import counted
from paramserver.protocol import system
from paramserver.protocol.errors import Error

PATIENCE = 15.0


def folder() -> Path:
    """By the machine's name, since a lab's machines share their homes."""
    return system.cache_folder() / "workers" / platform.node()


def is_paused() -> bool:
    with contextlib.suppress(OSError):
        return (folder() / "paused").exists()
    return False


class Presence:
    """A worker holds a lock for as long as it may hold memory, so that `pause` can wait for it."""

    def __init__(self, name: str) -> None:
        self._lock = filelock.FileLock(folder() / f"{name}.lock", thread_local=False)

    def hold(self) -> None:
        # Where nothing can be written, nobody can pause it either.
        with contextlib.suppress(OSError):
            folder().mkdir(parents=True, exist_ok=True)
            self._lock.acquire()

    def release(self) -> None:
        self._lock.release(force=True)
        with contextlib.suppress(OSError):
            Path(self._lock.lock_file).unlink()


def _is_held(path: Path) -> bool:
    try:
        with filelock.FileLock(path, timeout=0):
            pass
    except filelock.Timeout:
        return True
    path.unlink(missing_ok=True)
    return False


def pause() -> str:
    try:
        folder().mkdir(parents=True, exist_ok=True)
        held = working = list(filter(_is_held, folder().glob("*.lock")))
        (folder() / "paused").touch()
        deadline = time.perf_counter() + PATIENCE
        while held := list(filter(_is_held, held)):
            if time.perf_counter() > deadline:
                raise Error(f"{counted(len(held), 'worker')} did not pause within {PATIENCE:g} s. Stop it with Ctrl-C.")
            time.sleep(0.05)
    except OSError as error:
        raise Error(f"Cannot write in {folder()} ({error.strerror}). Stop the worker with Ctrl-C instead.") from None
    found = f"Paused {counted(len(working), 'worker')}, whose memory is free." if working else "No worker is at work."
    return f"{found} None will compute here until you run `paramserver resume`."


def resume() -> str:
    if not is_paused():
        return "This machine's workers were not paused."
    (folder() / "paused").unlink(missing_ok=True)
    return "This machine's workers may compute again."
