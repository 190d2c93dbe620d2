"""One error for the user to act on, and one for a peer that breaks the protocol."""

import errno

MISUSE_STATUS = 2


class Error(Exception):
    """The run cannot go on. The message names the cause and the next step."""


class UsageError(Error, ValueError):
    """The script or the command line asks for something that cannot work.

    It is also a ValueError, since that is what a bad argument raises elsewhere in Python.
    """


class WorkersMisuse(UsageError):
    """The script's mistake, as workers reported it. The server's own traceback does not lead to it."""


class ServerStopped(Error):
    """The server ended the run early, and has said why."""


class ProtocolError(Exception):
    """A peer sent something that the protocol does not allow."""


def exit_status(error: Error) -> int:
    return MISUSE_STATUS if isinstance(error, UsageError) else 1


def out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError for it."""
    by_text = isinstance(error, RuntimeError) and any(each in str(error) for each in ("of memory", "allocate memory"))
    return by_text or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def failure_of_worker(error: BaseException) -> str:
    if out_of_memory(error):
        return f"it ran out of memory ({describe(error)[:300]}). Free some on that machine, or set max_share"
    return describe(error)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
