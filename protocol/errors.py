"""One error for the user to act on, and one for a peer that breaks the protocol."""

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


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
