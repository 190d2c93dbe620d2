"""What differs between Linux, macOS and Windows. Each function asks which system this is when it is called."""

import _thread
import contextlib
import ctypes
import functools
import multiprocessing
import os
import platform
import re
import shlex
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import platformdirs

_LOW_PRIORITY = 10


def _is(name: str) -> bool:
    return sys.platform == name


_PLAIN = re.compile(r"(?!-[^-]*[.:])[\w./:=+-]+")
"""PowerShell would split a short option at a dot or a colon."""

_SPECIAL_IN_QUOTES = re.compile(r'["$`!\x00-\x1f\u201c-\u201e]|%.*%|\\\\|\\$|^$')
"""What one of bash, PowerShell and cmd changes or drops even between double quotes."""


def command_line(words: Sequence[str | PurePath]) -> str:
    """To be pasted into bash, PowerShell or cmd alike. Give a path as a Path, and it gets forward slashes.

    A word that no spelling carries through all three is quoted for this system's shell, which `quoting_note` names.
    """
    return " ".join(_quoted(word.as_posix() if isinstance(word, PurePath) else word) for word in words)


def _quoted(word: str) -> str:
    if _PLAIN.fullmatch(word):
        return word
    if not _SPECIAL_IN_QUOTES.search(word):
        return f'"{word}"'
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'" if _is("win32") else shlex.quote(word)


def quoting_note(words: Sequence[str]) -> str:
    """A sentence to follow the command, or nothing if it suits every shell."""
    if not any(map(_SPECIAL_IN_QUOTES.search, words)):
        return ""
    return f"It is quoted for {'PowerShell' if _is('win32') else 'bash'}. Another shell needs its own quotes."


def replaces_open_files() -> bool:
    """Whether a file that is open or mapped can be renamed, replaced and removed."""
    return not _is("win32")


def replace(source: Path, target: Path) -> None:
    """Outwaits a reader that has the target open for a moment, as `show` or a virus scanner does."""
    for _ in range(0 if replaces_open_files() else 10):
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.05)
    os.replace(source, target)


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


@functools.cache
def signal_when_console_closes() -> object:
    """Windows ends a process as soon as its handlers return, and Python's returns at once. Ours stays, which gives
    the main thread the five seconds that Windows allows. The cache keeps it alive.
    """
    if sys.platform != "win32":
        return None

    @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
    def handle(event: int) -> bool:
        if event in (signal.CTRL_C_EVENT, signal.CTRL_BREAK_EVENT) or not callable(signal.getsignal(signal.SIGBREAK)):
            return False
        signal_main_thread(signal.SIGBREAK)
        time.sleep(60)
        return True

    ctypes.windll.kernel32.SetConsoleCtrlHandler(handle, True)
    return handle


def apart_from_ctrl_c() -> dict[str, Any]:
    """Popen's options for a child that Ctrl-C does not reach."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def await_closed_pipe(descriptor: int) -> None:
    """Return when the other end has closed."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        # A read that blocks there holds up every other use of the pipe, and loading a DLL makes one.
        with contextlib.suppress(OSError):
            while _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor)):
                time.sleep(0.1)
    else:
        while os.read(descriptor, 1):
            pass


def importing_script_again() -> bool:
    """Whether this is a child, such as a loader's process, that was not forked and is now running the script's top."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def cache_folder() -> Path:
    if named := os.environ.get("PARAMSERVER_CACHE_DIR", "").strip():
        return Path(named).expanduser().absolute()
    return platformdirs.user_cache_path("paramserver", appauthor=False)


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if _is("win32") else "bin/python")


def give_way() -> None:
    """To the programs of the machine's owner. It holds for the threads and processes that are started afterwards."""
    if sys.platform == "win32":
        import psutil

        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
        return
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, max(_LOW_PRIORITY, os.getpriority(os.PRIO_PROCESS, 0)))
        # Linux shares a processor among sessions first, whatever the priorities within them.
        if _is("linux") and os.getsid(0) == os.getpid():
            Path("/proc/self/autogroup").write_text(str(os.getpriority(os.PRIO_PROCESS, 0)))


def hide_from_process_list(secret_options: Sequence[str]) -> None:
    """The values of these options. On Windows no other user can read a command line."""
    line = " ".join(each.replace(" ", "\N{NO-BREAK SPACE}") for each in sys.orig_argv)
    hidden = re.sub(rf"({'|'.join(secret_options)})([ =])[^ ]+", r"\1\2*", line)
    if hidden != line and not _is("win32"):
        # Otherwise it would write over the environment too, where others look for this process's variables.
        os.environ["SPT_NOENV"] = "1"
        import setproctitle

        setproctitle.setproctitle(hidden)
        del os.environ["SPT_NOENV"]


def obey_escape_codes() -> None:
    """Windows' older console shows them as text until it is asked."""
    if sys.platform == "win32":
        import colorama

        colorama.just_fix_windows_console()


def performance_cores() -> int | None:
    """On Apple silicon, where torch uses only these."""
    if _is("darwin"):
        with contextlib.suppress(OSError, ValueError):
            command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
            return int(subprocess.run(command, capture_output=True, check=False).stdout)
    return None


@functools.cache
def keep_freed_memory() -> None:
    """glibc gives a step's gradients back to the kernel, and touching fresh pages takes longer than summing them."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 256 << 20)
        # Setting either stops glibc from raising this one by itself, so it is set to where that would end.
        libc.mallopt(mmap_threshold, 32 << 20)


def give_back_freed_memory() -> None:
    """glibc seldom reuses a freed tensor's place for the next of that size, once small things have settled in it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def seconds_to_be_refused() -> float:
    """Windows tries a closed port several times, for a little over two seconds, before it says so."""
    return 3.0 if _is("win32") else 0.0


def network_permission() -> str:
    """What to add where the LAN seems not to be there. It follows a sentence that lacks its full stop."""
    if _is("darwin"):
        return ". On a Mac, also allow your terminal under System Settings > Privacy & Security > Local Network"
    return ""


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
