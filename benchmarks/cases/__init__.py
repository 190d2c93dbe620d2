"""Every case by name, the most important first, with roughly the seconds that it takes on two quiet cores."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.bench import Bench
from benchmarks.cases import (
    awkward,
    core,
    estimate,
    exact,
    faults,
    following,
    lossy,
    modes,
    own_cost,
    own_work,
    pieces,
    real,
    server,
    show,
    soak,
    standing,
    watching,
)


class Case(NamedTuple):
    run: Callable[[Bench], None]
    seconds: int


MAIN = {
    "real": Case(real.real, 1500),
    "estimate": Case(estimate.estimate, 330),
    "standing": Case(standing.standing, 130),
    "batch-norm": Case(following.batch_norm, 120),
    "following": Case(following.following, 90),
    "max-share": Case(pieces.max_share, 70),
    "swing-4": Case(partial(exact.swinging, 4, 1), 80),
    "swing-8": Case(partial(exact.swinging, 8, 1), 100),
    "swing-4-uneven": Case(partial(exact.swinging, 4, 4), 120),
    "slow-machine": Case(awkward.slow_machine, 60),
    "dip": Case(awkward.dip, 30),
    "memory": Case(server.memory, 50),
    "many-tensors": Case(awkward.many_tensors, 30),
    "paced-4": Case(partial(exact.paced, 4, 1.0), 50),
    "paced-8": Case(partial(exact.paced, 8, 1.0), 75),
    "paced-4-short": Case(partial(exact.paced, 4, 0.3), 35),
    "paced-4-uneven": Case(exact.uneven, 55),
    "paced-4-join": Case(exact.paced_join, 25),
    "one-machine": Case(exact.one_machine, 55),
    "alone": Case(own_cost.alone, 20),
    "no-worker": Case(own_cost.no_worker, 20),
    "call": Case(own_work.call, 70),
    "checks": Case(own_cost.checks, 45),
    "join-checks": Case(own_cost.join_checks, 15),
    "paced-3": Case(server.three_machines, 30),
    "push": Case(server.push, 25),
    "compressed": Case(lossy.compressed, 180),
    "local": Case(lossy.local, 55),
}

FURTHER = {
    "stalls-parallel": Case(faults.stalls_parallel, 170),
    "stalls": Case(faults.stalls, 60),
    "restart": Case(faults.restart, 20),
    "finetune-compressed": Case(lossy.finetune, 70),
    "modes": Case(modes.four_modes, 150),
    "async": Case(modes.asynchronous, 200),
    "conv": Case(partial(modes.lowrank, "conv"), 200),
    "transformer": Case(partial(modes.lowrank, "transformer"), 250),
    "embedding": Case(modes.embedding, 40),
    "core": Case(core.scaling, 10),
    "show": Case(show.long_runs, 90),
    "watching": Case(watching.watching, 70),
    "gigabyte": Case(server.gigabyte, 120),
    "many-samples": Case(server.many_samples, 30),
    "soak": Case(soak.churn, 2400),
}
