"""What differs between Linux, macOS and Windows. Each function asks which system this is when it is called."""

import _thread
import contextlib
import ctypes
import os
import re
import shlex
import signal
import socket
import stat
import sys
import threading
from collections.abc import Sequence
from pathlib import Path


def _is(platform: str) -> bool:
    return sys.platform == platform


_PLAIN = re.compile(r"(?!-[^-]*[.:])[\w./:=+-]+")
"""PowerShell would split a short option at a dot or a colon."""

_SPECIAL_IN_QUOTES = re.compile(r'["$`!\x00-\x1f\u201c-\u201e]|%.*%|\\\\|\\$|^$')
"""What one of bash, PowerShell and cmd changes or drops even between double quotes."""


def command_line(words: Sequence[str | Path]) -> str:
    """To be pasted into bash, PowerShell or cmd alike. Give a path as a Path, and it gets forward slashes.

    A word that no spelling carries through all three is quoted for this system's shell, which `quoting_note` names.
    """
    return " ".join(_quoted(word.as_posix() if isinstance(word, Path) else word) for word in words)


def _quoted(word: str) -> str:
    if _PLAIN.fullmatch(word):
        return word
    if not _SPECIAL_IN_QUOTES.search(word):
        return f'"{word}"'
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'" if _is("win32") else shlex.quote(word)


def quoting_note(words: Sequence[str | Path]) -> str:
    """A sentence to follow the command, or nothing if it suits every shell."""
    if not any(command_line([word]).startswith("'") for word in words):
        return ""
    return f"Its single quotes are for {'PowerShell' if _is('win32') else 'bash'}. Another shell needs its own."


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
