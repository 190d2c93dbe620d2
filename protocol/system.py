"""What differs between Linux, macOS and Windows. Each function asks which system this is when it is called."""

import _thread
import contextlib
import ctypes
import os
import signal
import socket
import stat
import sys
import threading
from pathlib import Path


def _is(platform: str) -> bool:
    return sys.platform == platform


def replaces_open_files() -> bool:
    """Whether a file that is open or mapped can be renamed, replaced and removed."""
    return not _is("win32")


def sync_file(descriptor: int) -> None:
    """Return once the file would outlast a power cut."""
    if _is("darwin"):
        import fcntl

        # There fsync stops at the drive's cache. Some file systems, such as network shares, offer nothing more.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, vars(fcntl)["F_FULLFSYNC"])
            return
    os.fsync(descriptor)


def sync_directory(path: Path) -> None:
    """The same for the names in a directory. Windows and some file systems cannot, and the rename stands anyway."""
    if _is("win32"):
        return
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)


def stop_signals() -> list[signal.Signals]:
    """Those that ask a process to end: Ctrl-C, kill, a closed terminal, a limit on CPU time, and Ctrl-Break."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGXCPU", "SIGBREAK")
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def signal_main_thread(number: signal.Signals) -> None:
    """Run the signal's handler. Where the system can, this also ends a sleep or a wait."""
    if _is("win32"):
        _thread.interrupt_main(number)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def fail_at_exit() -> None:
    """From an exit handler, which Python gives no say in the status: make it 1."""
    if _is("win32"):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    # C's exit handlers run after Python has run its own and closed the script's files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


ports_kept_from_forks: set[int] = set()
"""A forked child, such as a loader's process, would hold a server's port and connections past the server's death."""


def _drop_inherited_sockets() -> None:
    if not ports_kept_from_forks:
        return
    # With a default timeout, looking at a socket would make it non-blocking in the parent too.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            if _port_of(descriptor) in ports_kept_from_forks:
                # The number stays taken, in case its owner closes it.
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    socket.setdefaulttimeout(timeout)
    ports_kept_from_forks.clear()


def _port_of(descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            with socket.socket(fileno=os.dup(descriptor)) as copy:
                if copy.family in (socket.AF_INET, socket.AF_INET6):
                    return int(copy.getsockname()[1])
    return None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_sockets)
