"""Windows, macOS and Python 3.14 start a loader's processes by importing the script again, and a script that was
written on an older Linux is seldom ready for that.
"""

import functools
import logging
import multiprocessing
import sys
import traceback
from typing import Any

from torch.utils.data import DataLoader

from paramserver.protocol.errors import UsageError

log = logging.getLogger("paramserver")

_CAUSE = (
    "This machine starts a loader's processes by importing the script again, so num_workers needs the script's work "
    'under `if __name__ == "__main__":`.'
)


def can_start_processes(loader: DataLoader[Any], *, dispensable: bool) -> bool:
    """Where they cannot start, that is an error, unless the same batches can be had without them."""
    context: Any = loader.multiprocessing_context
    # Asking plainly would fix the method, and the script may yet want to choose it.
    chosen = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    if (chosen or multiprocessing.get_all_start_methods()[0]) == "fork" or not _script_lacks_guard():
        return True
    if not dispensable or loader.worker_init_fn:
        raise UsageError(f"{_CAUSE} Add that line, or set num_workers=0.")
    _warn_once()
    return False


def _script_lacks_guard() -> bool:
    main = sys.modules["__main__"]
    # A notebook is not imported again, and neither is a package's __main__.py.
    if not hasattr(main, "__file__") or getattr(main.__spec__, "name", "").endswith("__main__"):
        return False
    tops = [
        frame.f_code
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals is vars(main) and frame.f_code.co_name == "<module>"
    ]
    return bool(tops) and "__main__" not in tops[-1].co_consts


@functools.cache
def _warn_once() -> None:
    log.warning("%s Until it is, this process loads the data itself, which may be slower.", _CAUSE)
