"""The command that started this script, and the workers that it starts beside the server."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from paramserver.protocol.address import Address

CHILD = "PARAMSERVER_CHILD"
"""Set for a worker whose standard input is a pipe from the server that started it."""

_PATIENCE = 1.5


@dataclass
class Launch:
    command: str
    flags: dict[str, Any]
    argv: list[str]
    """The script and its arguments."""
    folder: str = field(default_factory=os.getcwd)
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    """As it was before the script could change it."""
    run: Any = None
    """Set by `join`."""


current: Launch | None = None


class Children:
    def __init__(self, launch: Launch, count: int, server: Address, token: str, threads: int | None) -> None:
        if server.wildcard:
            server = Address("::1" if ":" in server.host else "127.0.0.1", server.port)
        options = ["--server", str(server), *(["--threads", str(threads)] if threads else [])]
        self._processes = [
            subprocess.Popen(
                # -P keeps the working folder, where a script may be called anything, off the module path.
                [sys.executable, "-P", "-m", "paramserver", "worker", *options, "--", *launch.argv],
                cwd=launch.folder,
                # Other users can read a command line, but not the environment.
                env={**launch.environment, "PARAMSERVER_TOKEN": token, CHILD: "1"},
                stdin=subprocess.PIPE,
                # Ctrl-C then reaches only the server, which stops them in good order.
                start_new_session=True,
            )
            for _ in range(count)
        ]

    def statuses(self) -> list[int | None]:
        """None for each that is still running."""
        return [process.poll() for process in self._processes]

    def stop(self, *, told: bool) -> None:
        """Those that were `told` that the run is over get a moment to end their scripts."""
        if told:
            self._wait()
        for process in self._processes:
            process.terminate()
        self._wait()
        for process in self._processes:
            process.kill()
            process.wait()
            assert process.stdin
            process.stdin.close()

    def _wait(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))


def end_with_parent() -> None:
    """The pipe on standard input closes however the server dies."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2 * _PATIENCE)
        os._exit(1)

    threading.Thread(target=watch, name="paramserver-parent", daemon=True).start()
