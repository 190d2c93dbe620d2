"""The server's own work for one call, which must grow no faster than the target's tensors do."""

import threading
import time
from dataclasses import replace
from functools import partial
from statistics import median

from torch import nn

from benchmarks import pretrained
from benchmarks.bench import Bench
from benchmarks.cases.own_cost import _in_turn, _on_a_server, _parallel_loop
from benchmarks.cluster import Script
from benchmarks.job import Job
from benchmarks.results import Figures


def _script_and_engine() -> float:
    engine = [each.ident for each in threading.enumerate() if each.name == "paramserver-engine" and each.ident]
    return time.thread_time() + sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in engine)


def _beside_plain(job: Job) -> Figures:
    """The plain loop gets a batch the size of the server's share. Threads' clocks leave out the waiting."""
    model, optimizer = job.build()
    ours, plain = _in_turn(job, _parallel_loop(job), job.loop(model, optimizer, job.even_shares(0)), _script_and_engine)
    return {"ms": [1000 * median(ours)], "plain_ms": [1000 * median(plain)], "tensors": len(list(model.parameters()))}


def _deeper(model: nn.Module) -> nn.Module:
    """DistilBERT has 8 tensors, and 16 more in each of its 6 layers. So 65 layers have ten times as many."""
    model.config.n_layers = 65
    return type(model)(model.config)


def call(bench: Bench) -> None:
    workload = pretrained.narrow_distilbert()
    jobs = {
        "parallel": Job(workload, *bench.size((120, 20), (8, 4))),
        "ten-times": Job(replace(workload, model=lambda: _deeper(workload.model())), *bench.size((50, 10), (8, 4))),
    }
    script = Script({"shares": "even"})
    bench.measure({name: partial(_on_a_server, job, script, partial(_beside_plain, job)) for name, job in jobs.items()})
