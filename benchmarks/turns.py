"""Contenders that take turns of a few steps on two hosts, so that a drift in a core's speed reaches them all."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from statistics import mean
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.cluster import DEFAULTS, Parallel, Script
from benchmarks.job import Machines
from benchmarks.launch import FORK, Launch, launch
from benchmarks.ordinary import Ordinary
from benchmarks.peers import with_power_sgd
from benchmarks.results import Figures
from testbed.delay import delayed
from testbed.lan import INTERFACE

MACHINES = 2
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


class Step(NamedTuple):
    seconds: float
    loss: float


def keep_freed_memory() -> None:
    """As paramserver does by default. The variable makes it leave these settings alone, so that all have the same."""
    os.environ["MALLOC_TRIM_THRESHOLD_"] = str(kept := 256 << 20)
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, kept)
    libc.mallopt(_MMAP_THRESHOLD, 32 << 20)


def _nothing() -> None:
    pass


def training_steps(
    workload: Ordinary,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    part: tuple[int, int] = (0, 1),
    after: Callable[[], object] = _nothing,
) -> Iterator[Step]:
    for step in count():
        began, total = time.perf_counter(), 0.0
        calls = workload.batch(step, *part)
        for batch in calls:
            holds_back = isinstance(model, DistributedDataParallel) and batch is not calls[-1]
            with model.no_sync() if holds_back else nullcontext(), torch.set_grad_enabled(workload.trains):
                loss = workload.loss(model, batch) / len(calls)
                if workload.trains:
                    loss.backward()
            total += loss.item()
        if workload.trains:
            optimizer.step()
            optimizer.zero_grad()
        after()
        yield Step(time.perf_counter() - began, total)


def _obey(orders: Connection, loops: Mapping[str, Iterator[Step]]) -> None:
    orders.send("ready")
    for contender, steps in iter(orders.recv, None):
        orders.send([next(loops[contender]) for _ in range(steps)])


def _peers(workload: Ordinary, started: Launch, rank: int, orders: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
    dist.init_process_group("gloo", f"file://{started.folder}/rendezvous", rank=rank, world_size=MACHINES)
    model, optimizer = workload.copy()
    # The copies are equal already, and a slow link would take long to say so.
    wrapped = with_power_sgd(model, workload.power_sgd, init_sync=False) if workload.power_sgd else None
    wrapped = wrapped or DistributedDataParallel(model, init_sync=False)
    loops = {
        "ddp": training_steps(
            workload, wrapped, optimizer, (rank, MACHINES), _nothing if workload.trains else dist.barrier
        ),
        "limit": training_steps(workload, *workload.copy(), (rank, MACHINES), dist.barrier),
    }
    _obey(orders, loops | ({} if rank else {"one-process": training_steps(workload, *workload.copy())}))


class Turns(Parallel):
    """paramserver has its two processes to itself, since it watches every optimizer in the server's."""

    def __init__(self, workload: Ordinary, started: Launch, delay: float) -> None:
        script = Script({**DEFAULTS.settings, "compress": "auto"}) if workload.power_sgd else DEFAULTS
        super().__init__(Machines(machines=MACHINES), script, started)
        self.workload, self._delay = workload, delay
        self.steps: dict[str, list[Step]] = {}
        self._orders, self._obeying = zip(*(FORK.Pipe() for _ in range(1 + MACHINES)), strict=True)
        server, *ranks = self._orders
        self._takers = {"parallel": [server], "share": [server], "one-process": ranks[:1], "ddp": ranks, "limit": ranks}

    def start(self) -> None:
        self.start_server()
        for rank, orders in enumerate(self._obeying[1:]):
            self.launch.start(f"rank-{rank}", rank, partial(_peers, self.workload, self.launch, rank, orders))
        self.start_workers()
        for orders in self._orders:
            self._answer(orders)

    def _work(self, machine: int) -> Figures:
        if self._delay:
            host, port = self.address.split(":")
            self.credentials = ["--server", delayed(host, int(port), self._delay), *self.credentials[2:]]
        return super()._work(machine)

    def loop(self) -> dict[str, Any]:
        def steps(**settings: str) -> Iterator[Step]:
            model, optimizer = self.workload.copy()
            yield from training_steps(self.workload, self.parallel(model, **settings), optimizer)

        model, optimizer = self.workload.copy()
        ours = training_steps(self.workload, self.parallel(model, batch_norm=self.workload.batch_norm), optimizer)
        _obey(self._obeying[0], {"parallel": ours, "share": steps(batch_norm="share")})
        return {}

    def take(self, contender: str, steps: int) -> list[float]:
        """The seconds of each of its next steps, on the first host."""
        for orders in self._takers[contender]:
            orders.send((contender, steps))
        answers = zip(*map(self._answer, self._takers[contender]), strict=True)
        taken = [Step(ranks[0].seconds, mean(rank.loss for rank in ranks)) for ranks in answers]
        self.steps.setdefault(contender, []).extend(taken)
        self.launch.progress.steps += steps
        return [step.seconds for step in taken]

    def end(self) -> None:
        self._orders[0].send(None)
        self.launch.result(self.server)

    def _answer(self, orders: Connection) -> Any:
        self.launch.wait_until(partial(orders.poll, 0.5), poll_seconds=0, patience=600)
        return orders.recv()


@contextmanager
def turns(workload: Ordinary, mbit: int, delay: float = 0) -> Iterator[Turns]:
    workload.original()
    keep_freed_memory()
    with launch(MACHINES, mbit, pinned=True) as started:
        running = Turns(workload, started, delay)
        running.start()
        yield running
        running.end()
