"""The core's time a step with 10, 100 and 1,000 simulated workers."""

import random
import time
from collections import deque
from functools import partial
from itertools import accumulate

from benchmarks.bench import Bench
from benchmarks.results import Figures
from paramserver.core import events as ev
from paramserver.core.engine import Engine
from paramserver.core.ledger import Ledger
from paramserver.core.loops import Loops
from paramserver.core.policies.asynchronous import AsyncPolicy
from paramserver.core.policies.policy import Policy
from paramserver.core.policies.sync import SyncPolicy
from paramserver.core.work import Kind, Rules, Work

SHARE = 32


def seconds_a_step(policy: type[Policy], workers: int) -> float:
    """Workers of uneven speed answer at once on a fake clock, so all the time is the core's."""
    steps = max(10, 5000 // workers)
    speeds = [random.Random(worker).uniform(1e-3, 3e-3) for worker in range(workers)]
    ends = tuple(accumulate([SHARE * workers] * steps))
    core = Engine(Loops(policy, Rules(min_workers=workers)))
    events: deque[ev.Event] = deque([ev.Opened(Ledger(Work(Kind.BATCHES, ends[-1], ends)))])
    for worker in range(workers):
        events += [ev.Joined(worker), ev.AtLoop(worker)]
    pushes: deque[ev.Event] = deque()
    began = time.process_time()
    while events or pushes:
        for instruction in core.handle((events or pushes).popleft(), 0.0):
            if isinstance(instruction, ev.Grant):
                lease = instruction.lease
                events += [ev.Delivered(lease.worker, lease.id), ev.Began(lease.worker, lease.id)]
                pushes.append(ev.Pushed(lease.worker, lease.id, 1.0, speeds[lease.worker] * lease.task.size))
            elif isinstance(instruction, ev.AwaitLink):
                events.append(ev.LinkFree(instruction.worker))
            elif isinstance(instruction, ev.Update):
                events.append(ev.Tick())
    assert core.scheduler.policy is None, "the loop did not finish"
    return (time.process_time() - began) / steps


def _thrice(policy: type[Policy], workers: int) -> Figures:
    return {"ms": [1000 * seconds_a_step(policy, workers) for _ in range(3)]}


def scaling(bench: Bench) -> None:
    for mode, policy in (("sync", SyncPolicy), ("async", AsyncPolicy)):
        counts = bench.size((10, 100, 1000), (10,))
        bench.measure({f"{mode}-{workers}": partial(_thrice, policy, workers) for workers in counts})
