"""`paramserver ray`: the server stays in this process, and each worker is a Ray task."""

import importlib.util
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paramserver.launch.context import CHILD, PATIENCE, Launch, ServerInfo, worker_command
from paramserver.protocol.errors import Error
from paramserver.protocol.transport.addresses import Address

log = logging.getLogger("paramserver")

_KILLED = 128 + 9
_STEADY = 60.0
_MOST_EARLY_DEATHS = 5
"""A worker that dies this often in a row, each time before `_STEADY` seconds, would go on dying: it lacks memory."""


@contextmanager
def cluster() -> Iterator[Address]:
    """Connects to the running cluster, and gives the address on which its nodes can reach a server here."""
    if not importlib.util.find_spec("ray"):
        raise Error('`paramserver ray` needs Ray. In paramserver\'s folder, run: pip install ".[ray]"')
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init("auto", logging_level=logging.ERROR)
    except ray.exceptions.RayError as error:
        # Ray misses its token before it misses the cluster.
        raise Error(
            f"Cannot connect to a Ray cluster. If none is running, start one with `ray start --head`. Ray says: {error}"
        ) from None
    except ConnectionError:
        raise Error(
            "No Ray cluster is running here. Start one with `ray start --head`, or on a node of yours, set RAY_ADDRESS."
        ) from None
    # Ray's own handler would end the server without a checkpoint.
    signal.signal(signal.SIGTERM, handler)
    try:
        yield Address(ray.util.get_node_ip_address(), 0)
    finally:
        ray.shutdown()


def _work(arguments: list[str], folder: str, variables: dict[str, str]) -> Iterator[str | int]:
    """The task: yields each line of a worker's output, then its status. Ray has set its GPUs and its threads."""
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        # Where the folder is missing, Ray's own holds the job's files if it has any.
        cwd=folder if os.path.isdir(folder) else None,
        env={**os.environ, **variables, CHILD: "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        assert process.stdout
        # Ray drives a generator with send(), which `yield from` would pass on to the file.
        for line in process.stdout:  # noqa: UP028
            yield line
        yield process.wait()


class RayWorkers:
    def __init__(self, launch: Launch, info: ServerInfo) -> None:
        import ray

        settings = info.settings
        wanted = {"CPU": settings.cpus, "GPU": settings.gpus}
        for kind, each in wanted.items():
            if (total := ray.cluster_resources().get(kind, 0)) < each * settings.workers:
                message = "The workers need %g %ss and the Ray cluster has %g. Some will wait until it grows."
                log.warning(message, each * settings.workers, kind, total)
        self._task = ray.remote(num_cpus=settings.cpus, num_gpus=settings.gpus, max_retries=0)(_work)
        self._arguments = worker_command(launch, info), launch.folder, info.variables
        self._statuses: list[int | None] = [None] * settings.workers
        self._running: dict[int, Any] = {}
        self._stopping = False
        self._lock = threading.Lock()
        self._threads = [
            threading.Thread(target=self._keep_alive, args=[slot], name="paramserver-ray", daemon=True)
            for slot in range(settings.workers)
        ]
        for thread in self._threads:
            thread.start()

    def _keep_alive(self, slot: int) -> None:
        early_deaths = 0
        while True:
            began = time.perf_counter()
            status = self._run_once(slot)
            early_deaths = early_deaths + 1 if time.perf_counter() - began < _STEADY else 0
            # A script that ends or raises would only do the same again.
            if self._stopping or 0 <= status < 128:
                break
            if early_deaths == _MOST_EARLY_DEATHS:
                log.warning("Ray task %d was killed %d times in a row, and is not replaced.", slot, early_deaths)
                break
            log.warning("Ray task %d was killed. Starting another.", slot)
        self._statuses[slot] = status

    def _run_once(self, slot: int) -> int:
        import ray

        with self._lock:
            if self._stopping:
                return _KILLED
            task = self._running[slot] = self._task.remote(*self._arguments)
        status = _KILLED
        try:
            for reference in task:
                if isinstance(item := ray.get(reference), int):
                    status = item
                else:
                    sys.stderr.write(f"(task {slot}) {item.rstrip()}\n")
        except ray.exceptions.RayError as error:
            if not self._stopping:
                log.warning("Ray task %d: %s", slot, error)
            if isinstance(error, ray.exceptions.RayTaskError):
                status = 1
        return status

    def statuses(self) -> list[int | None]:
        return list(self._statuses)

    def stop(self, *, told: bool) -> None:
        import ray

        with self._lock:
            self._stopping = True
        # Even after a failure, since the reason may be in output that is still on its way.
        self._wait()
        for slot, task in self._running.items():
            if self._statuses[slot] is None:
                ray.cancel(task, force=True)
        self._wait()

    def _wait(self) -> None:
        deadline = time.perf_counter() + PATIENCE
        for thread in self._threads:
            thread.join(max(0, deadline - time.perf_counter()))
