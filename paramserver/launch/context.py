"""The command that started this script, and the workers that it starts beside the server."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from paramserver.protocol import system
from paramserver.protocol.transport.addresses import Address
from paramserver.settings import Settings

CHILD = "PARAMSERVER_CHILD"
"""Set for a worker whose standard input is a pipe from the process that started it."""

PATIENCE = 1.5


@dataclass(frozen=True)
class ServerInfo:
    """From a server that is listening, to the workers that start with it."""

    settings: Settings
    server: Address
    token: str
    connected: Callable[[], int]
    trusted: bool = False
    """Whether `token` is a KEY, for workers that have no script and run the server's code."""


class WorkerGroup(Protocol):
    """The workers that start with the server."""

    def statuses(self) -> list[int | None]:
        """None for each that is still running."""

    def stop(self, *, told: bool) -> None:
        """Those that were `told` that the run is over get a moment to end their scripts."""


@dataclass
class Launch:
    command: str
    flags: dict[str, Any]
    argv: list[str]
    """The script and its arguments."""
    folder: str = field(default_factory=os.getcwd)
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    """As it was before the script could change it."""
    worker_group: Callable[["Launch", ServerInfo], WorkerGroup] | None = None
    """Given where a cluster's engine provides the workers."""
    run: Any = None
    """Set by `join`."""
    parallel: Any = None
    """Set by `parallel`: its server."""

    def start_workers(self, info: ServerInfo) -> WorkerGroup:
        return (self.worker_group or Children)(self, info)


current: Launch | None = None


def worker_command(launch: Launch, info: ServerInfo) -> list[str]:
    """Python's arguments. They leave out the token: other users can read a command line, but not the environment."""
    threads = ["--threads", str(info.settings.threads)] if info.settings.threads else []
    script = [] if info.trusted else ["--", *launch.argv]
    # -P keeps the working folder, where a script may be called anything, off the module path.
    return ["-P", "-m", "paramserver", "worker", "--server", str(info.server), *threads, *script]


def _own_gpu(environment: dict[str, str], worker: int) -> dict[str, str]:
    """Of several GPUs each worker sees one, so that "cuda" in the script is its own. They are dealt out in turn."""
    import torch

    if (count := torch.cuda.device_count()) < 2:
        return {}
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else list(map(str, range(count)))
    return {"CUDA_VISIBLE_DEVICES": gpus[worker % len(gpus)].strip()}


class Children:
    def __init__(self, launch: Launch, info: ServerInfo) -> None:
        if (server := info.server).wildcard:
            info = replace(info, server=Address("::1" if ":" in server.host else "127.0.0.1", server.port))
        environment = {
            **launch.environment,
            "PARAMSERVER_TRUST" if info.trusted else "PARAMSERVER_TOKEN": info.token,
            CHILD: "1",
        }
        self._processes = [
            subprocess.Popen(
                [sys.executable, *worker_command(launch, info)],
                cwd=launch.folder,
                env=environment | _own_gpu(launch.environment, worker),
                stdin=subprocess.PIPE,
                # Ctrl-C then reaches only the server, which stops them in good order.
                **system.apart_from_ctrl_c(),
            )
            for worker in range(info.settings.workers)
        ]

    def statuses(self) -> list[int | None]:
        return [process.poll() for process in self._processes]

    def stop(self, *, told: bool) -> None:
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
        deadline = time.perf_counter() + PATIENCE
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.perf_counter()))


def end_with_parent() -> None:
    """The pipe on standard input closes however the server dies."""

    def watch() -> None:
        system.await_closed_pipe(0)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2 * PATIENCE)
        os._exit(1)

    threading.Thread(target=watch, name="paramserver-parent", daemon=True).start()
