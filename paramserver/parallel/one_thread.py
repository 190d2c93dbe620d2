"""Only one thread's calls are spread, since a share seeds the global generators and a check changes the model."""

import threading

from paramserver.shares.doubt import Elsewhere, Feasible

_spreading: threading.Thread | None = None


def refuse_another() -> None:
    """That thread is the main one if it makes any call, and otherwise the first."""
    global _spreading
    current = threading.current_thread()
    if current is threading.main_thread() or _spreading is None or not _spreading.is_alive():
        _spreading = current
    if current is not _spreading:
        remedy = Feasible("Only one thread's calls are spread at a time, so make them all there.")
        raise Elsewhere("it is called from a second thread", remedy)
