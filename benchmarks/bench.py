"""What a case is given: it names its contenders, and they are run in turn and written to the results."""

import os
import platform
import re
import subprocess
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from benchmarks import results
from benchmarks.results import Figures, ms
from testbed import Unavailable

T = TypeVar("T")
CORES = len(os.sched_getaffinity(0))


class Failed(Exception):
    """A process died or stopped making progress, or the run did not do what the case is about."""


@cache
def _origin() -> Figures:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    software = f"Python {platform.python_version()}, torch {version('torch')}"
    commit = subprocess.run(["git", "rev-parse", "--short=7", "HEAD"], cwd=results.ROOT, capture_output=True, text=True)
    return {
        "machine": f"{CORES} cores ({named[1] if named else platform.machine()}), {software}",
        "commit": commit.stdout.strip() or "unknown",
    }


@dataclass
class Bench:
    case: str
    path: Path
    quick: bool = False
    only: Collection[str] = ()
    workloads: Collection[str] = ()
    links: Collection[str] = ()
    seconds: float = 0  # For the rounds of each ordinary model on each link.
    wheel: bool = False
    failed: bool = False

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def measure(self, contenders: Mapping[str, Callable[[], Figures]], launches: int = 1) -> None:
        """With several launches the contenders alternate, so that a drift in the machine's speed reaches them all."""
        runs: dict[str, list[Figures]] = {name: [] for name in contenders if not self.only or name in self.only}
        launches = self.size(launches, 1)
        for _ in range(launches):
            for name in list(runs):
                try:
                    runs[name].append(contenders[name]())
                except Unavailable:
                    raise
                except Exception as error:
                    reason = error if isinstance(error, Failed) else traceback.format_exc()
                    print(f"{self.case}, {name}: FAILED. {reason}", file=sys.stderr)
                    results.merge(self.path, self.case, name, None)
                    self.failed = True
                    del runs[name]
                else:
                    if len(runs[name]) == launches:
                        self._keep(name, runs[name])

    def _keep(self, name: str, runs: list[Figures]) -> None:
        figures = runs[0]
        if len(runs) > 1:
            figures = sorted(runs, key=ms)[len(runs) // 2] | {"ms": [ms(run) for run in runs]}
        origin = _origin() | ({"commit": f"{_origin()['commit']} as a wheel"} if self.wheel else {})
        results.merge(self.path, self.case, name, figures | origin)
        kept = results.load(self.path)[self.case][name]
        shown = (f"{key} {value}" for key, value in kept.items() if key not in {"curve", *_origin()})
        print(f"  {name}: {', '.join(shown)}", flush=True)
