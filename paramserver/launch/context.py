"""The command that started this script, and the workers that it starts beside the server."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from paramserver.protocol import system
from paramserver.protocol.transport.addresses import Address
from paramserver.settings import Settings

CHILD = "PARAMSERVER_CHILD"
"""Set for a worker whose standard input is a pipe from the process that started it."""

PATIENCE = 1.5
_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class ServerInfo:
    """From a server that is listening, to the workers that start with it."""

    settings: Settings
    server: Address
    token: str
    connected: Callable[[], int]
    trusted: bool = False
    """Whether `token` is a KEY, for workers that have no script and run the server's code."""

    @property
    def variables(self) -> dict[str, str]:
        """For the environment of a worker's process."""
        return {"PARAMSERVER_TRUST" if self.trusted else "PARAMSERVER_TOKEN": self.token}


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
    worked: bool = False
    """Set by `parallel` on a rank that is not the server."""
    trust_is_given: bool = False
    """The ranks have the KEY of rank 0's user, and need none from the launcher."""

    before_ending: Callable[[], None] = lambda: None
    """For a command that ends the process without its exit handlers."""

    def start_workers(self, info: ServerInfo) -> WorkerGroup:
        return (self.worker_group or Children)(self, info)


current: Launch | None = None


def _worker(settings: Settings) -> list[str]:
    threads = ["--threads", str(settings.threads)] if settings.threads else []
    # -P keeps the working folder, where a script may be called anything, off the module path.
    return ["-P", "-m", "paramserver", "worker", *threads]


def bare_worker_command(settings: Settings) -> list[str]:
    return [*_worker(settings), "--once", *(["--device", settings.device] if settings.device else [])]


def worker_command(launch: Launch, info: ServerInfo) -> list[str]:
    """Python's arguments. They leave out the secret: other users can read a command line, but not the environment."""
    if info.trusted:
        return [*bare_worker_command(info.settings), "--server", str(info.server)]
    return [*_worker(info.settings), "--server", str(info.server), "--", *launch.argv]


def start_child(
    arguments: Sequence[str], environment: Mapping[str, str], folder: str | None = None, *, python: Path | None = None
) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [python or sys.executable, *arguments],
        cwd=folder,
        env={**environment, CHILD: "1"},
        stdin=subprocess.PIPE,
        # Ctrl-C then reaches only its parent, which stops it in good order.
        **system.apart_from_ctrl_c(),
    )


def stop_children(processes: Sequence["subprocess.Popen[bytes]"], *, told: bool) -> None:
    """Those that were `told` that the run is over get a moment to end by themselves."""

    def wait() -> None:
        deadline = time.perf_counter() + PATIENCE
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.perf_counter()))

    if told:
        wait()
    for process in processes:
        process.terminate()
    wait()
    for process in processes:
        process.kill()
        process.wait()
        assert process.stdin
        process.stdin.close()


def _own_gpu(environment: dict[str, str], worker: int) -> dict[str, str]:
    """Of several GPUs each worker sees one, so that "cuda" in the script is its own. They are dealt out in turn."""
    import torch

    if (count := torch.cuda.device_count()) < 2:
        return {}
    visible = environment.get(_VISIBLE)
    gpus = visible.split(",")[:count] if visible else list(map(str, range(count)))
    return {_VISIBLE: gpus[worker % len(gpus)].strip()}


class Children:
    def __init__(self, launch: Launch, info: ServerInfo) -> None:
        if (server := info.server).wildcard:
            info = replace(info, server=Address("::1" if ":" in server.host else "127.0.0.1", server.port))
        arguments, environment = worker_command(launch, info), launch.environment | info.variables
        # The script may have chosen among the machine's GPUs, and a worker with no script cannot do so again.
        environment |= {_VISIBLE: os.environ[_VISIBLE]} if _VISIBLE in os.environ else {}
        # Under `parallel` the server computes too, most likely on the first GPU.
        first, deals_gpus = int(info.trusted), ":" not in (info.settings.device or "")
        self._processes = [
            start_child(arguments, environment | (_own_gpu(environment, worker) if deals_gpus else {}), launch.folder)
            for worker in range(first, first + info.settings.workers)
        ]

    def statuses(self) -> list[int | None]:
        return [process.poll() for process in self._processes]

    def stop(self, *, told: bool) -> None:
        stop_children(self._processes, told=told)


def end_with_parent() -> None:
    """The pipe on standard input closes however the server dies."""

    def watch() -> None:
        system.await_closed_pipe(0)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2 * PATIENCE)
        os._exit(1)

    threading.Thread(target=watch, name="paramserver-parent", daemon=True).start()
