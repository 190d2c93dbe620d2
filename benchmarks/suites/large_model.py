"""A model of 1 GB trains a few steps with two workers. It needs about 16 GB of memory, and 6 GB of disk."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.cluster import Script, train
from benchmarks.job import REFERENCE, Job, weight_bytes
from benchmarks.lan import UNLIMITED
from benchmarks.report import Bench, Case, Failed, Row, Skipped, memory_row
from benchmarks.workloads import Workload

LAYERS = 15
# The server at its target, and two workers that each hold weights, gradients and two parcels.
COPIES_IN_ALL = 17


def _workload(width: int) -> Workload:
    def model() -> nn.Module:
        hidden = [layer for _ in range(LAYERS) for layer in (nn.Linear(width, width), nn.LayerNorm(width))]
        return nn.Sequential(nn.Flatten(), nn.Linear(784, width), *hidden, nn.Linear(width, 10))

    @torch.no_grad()
    def loss(trained: nn.Module) -> float:
        images, labels = REFERENCE.train_set()[:32]
        return F.cross_entropy(trained(images), labels).item()

    optimizer = partial(torch.optim.Adam, lr=1e-6, fused=True)
    return replace(REFERENCE, model=model, evaluate=loss, optimizer=optimizer, batch_size=16, metric="loss")


def gigabyte(bench: Bench) -> Iterator[Row]:
    """Over sockets. The first epoch's checkpoint is written while the second trains."""
    workload = _workload(bench.size(4096, 512))
    size = weight_bytes(workload)
    if psutil.virtual_memory().available < COPIES_IN_ALL * size:
        raise Skipped(f"needs {COPIES_IN_ALL * size / 1e9:.0f} GB of free memory")
    ours = bench.once("gigabyte", partial(train, Job(workload, 4, 1, 2, UNLIMITED), Script(epochs=2)))
    if not all(worker["pushes"] for worker in ours.details["status"]["workers"]):
        raise Failed("A worker pushed nothing.")
    peak = ours.details["peak_bytes"]
    # Kept in the results, for the cost model.
    bench.once("copies", lambda: peak / size)
    yield Row(f"{size / 1e9:.2f} GB model, 2 workers, an unlimited link", ours.time, accuracy=f"loss {ours.score:.2f}")
    yield memory_row("the server's memory", peak, size)


CASES: dict[str, Case] = {"gigabyte": gigabyte}
