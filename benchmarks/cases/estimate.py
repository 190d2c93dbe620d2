"""What `paramserver estimate` says of the ordinary models, to set beside what the case `real` measures."""

import os
import re
import subprocess
import sys
from functools import partial

import paramserver
from benchmarks.bench import Bench, Failed
from benchmarks.ordinary import WORKLOADS
from benchmarks.results import LINKS, ROOT, Figures
from benchmarks.turns import keep_freed_memory, training_steps
from paramserver.monitor import estimate as words

_ROWS = {"125mbit": "Wi-Fi", "1gbit": "1 Gbit"}


def _measure(name: str) -> Figures:
    options = ["--compress", "auto"] * bool(WORKLOADS[name].power_sgd)
    command = [sys.executable, "-m", "paramserver", "estimate", *options, __file__, name]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    if done.returncode:
        raise Failed(done.stderr)
    cells = dict(re.findall(r"^  (Wi-Fi|1 Gbit) +(\S+)", done.stdout, re.MULTILINE))
    return {link: 1.0 if (cell := cells[_ROWS[link]]) == "no" else float(cell) for link in LINKS}


def estimate(bench: Bench) -> None:
    bench.measure({name: partial(_measure, name) for name in bench.workloads or WORKLOADS})


if __name__ == "__main__":
    # The slower link here has Wi-Fi's rate, and a cable's round trip.
    words.LINKS["Wi-Fi"] = words.LINKS["Wi-Fi"][0], words.LINKS["1 Gbit"][1]
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    keep_freed_memory()
    workload = WORKLOADS[sys.argv[1]]
    model, optimizer = workload.copy()
    for _ in training_steps(workload, paramserver.parallel(model, batch_norm=workload.batch_norm), optimizer):
        pass
