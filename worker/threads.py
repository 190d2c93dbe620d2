"""Shares a machine's cores among the processes of a run. More threads than cores can slow torch tenfold."""

import contextlib
import os
from pathlib import Path

import psutil
import torch

from paramserver.protocol import system


def cores() -> int:
    """The physical cores that this process may run on, less those that torch leaves out as too slow."""
    physical = system.performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(physical, len(psutil.Process().cpu_affinity())) if hasattr(psutil.Process, "cpu_affinity") else physical


def quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """How many cores' time the control groups allow, which torch's default ignores."""
    allowed = float("inf")
    with contextlib.suppress(OSError):
        for line in membership.read_text("utf-8", "surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for group in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError):
                    folder = root / controllers / group.relative_to("/")
                    time, period = " ".join((folder / file).read_text("ascii") for file in files).split()
                    allowed = min(allowed, int(time) / int(period)) if int(time) > 0 else allowed
    return allowed


class ThreadBudget:
    """Sets torch's thread count, unless the user has: by `threads`, OMP_NUM_THREADS or torch.set_num_threads."""

    def __init__(self, threads: int | None) -> None:
        self._cores, self._quota = cores(), quota()
        self._before = torch.get_num_threads()
        self._chosen: int | None = None
        if threads:
            torch.set_num_threads(threads)
        elif not os.environ.get("OMP_NUM_THREADS") and self._before >= self._cores:
            self._chosen = self._before
            self.share_with(1)

    def share_with(self, processes: int) -> None:
        threads = max(1, int(min(self._cores, self._quota) / max(1, processes)))
        if self._chosen == torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
            self._chosen = threads

    def release(self) -> None:
        if self._chosen == torch.get_num_threads() != self._before:
            torch.set_num_threads(self._before)
