"""Every case by name, the most important first, with roughly the seconds that it takes on two quiet cores."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.bench import Bench
from benchmarks.cases import core, exact, faults, lossy, modes, own_cost, server, show, soak, watching


class Case(NamedTuple):
    run: Callable[[Bench], None]
    seconds: int


MAIN = {
    "paced-4": Case(partial(exact.paced, 4, 1.0), 55),
    "paced-2": Case(partial(exact.paced, 2, 1.0), 40),
    "paced-8": Case(partial(exact.paced, 8, 1.0), 90),
    "paced-4-short": Case(partial(exact.paced, 4, 0.3), 35),
    "paced-4-uneven": Case(exact.uneven, 55),
    "one-machine": Case(exact.one_machine, 55),
    "paced-2-tiny": Case(partial(exact.paced, 2, 0.05), 20),
    "slow-links": Case(exact.slow_links, 90),
    "paced-4-join": Case(exact.paced_join, 25),
    "resnet": Case(exact.resnet, 70),
    "finetune": Case(exact.finetune, 65),
    "alone": Case(own_cost.alone, 20),
    "no-worker": Case(own_cost.no_worker, 20),
    "call": Case(own_cost.call, 25),
    "checks": Case(own_cost.checks, 45),
    "join-checks": Case(own_cost.join_checks, 15),
    "paced-3": Case(server.three_machines, 30),
    "push": Case(server.push, 25),
    "compressed": Case(lossy.compressed, 180),
    "parts": Case(exact.parts, 190),
    "memory": Case(server.memory, 60),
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
