"""What is trained. Every contender gets the same weights, batches and schedule from here."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from benchmarks.workloads import WORKLOADS, Workload

REFERENCE = WORKLOADS["mlp"]
LOCAL_STEPS = 50

Listener = Callable[[int], None]


@dataclass(frozen=True)
class Job:
    workload: Workload
    steps: int
    warmup: int  # The first steps, which are not timed.
    workers: int = 2
    mbit: int | None = None  # Each host's link. None puts every process on one machine.
    seed: int = 0
    snapshot_every: int | None = None  # Steps between the points of the accuracy curve.
    mark_every: int = 1  # Steps between time stamps, which take memory in the server's process.
    slowdown: float = 1  # How many times slower the last worker is.

    def __post_init__(self) -> None:
        # Loaded before the fork, so that the processes share it.
        self.workload.train_set()

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(self.seed)
        model = self.workload.model()
        return model, self.workload.optimizer(model.parameters())

    def schedule(
        self, optimizer: torch.optim.Optimizer, on_step: Listener | None = None, on_load: Listener | None = None
    ) -> LambdaLR:
        """A cosine schedule. It is stepped once per global batch, so it can also tell listeners the count."""

        class Cosine(LambdaLR):
            def step(self, epoch: int | None = None) -> None:
                super().step(epoch)
                if on_step and self.last_epoch:
                    on_step(self.last_epoch)

            def load_state_dict(self, state_dict: dict[str, Any]) -> None:
                super().load_state_dict(state_dict)
                if on_load:
                    on_load(self.last_epoch)

        return Cosine(optimizer, lambda step: (1 + math.cos(math.pi * step / self.steps)) / 2)

    def batches(self) -> Tensor:
        """The samples of every global batch: one shuffled epoch after another."""
        samples, needed = len(self.workload.train_set()), self.steps * self.workload.batch_size
        generator = torch.Generator().manual_seed(self.seed)
        epochs = [torch.randperm(samples, generator=generator) for _ in range(math.ceil(needed / samples))]
        return torch.cat(epochs)[:needed].view(self.steps, -1)

    def even_shares(self, worker: int) -> Tensor:
        return self.batches().tensor_split(self.workers, dim=1)[worker]

    def loader(self, batches: Tensor) -> DataLoader[Any]:
        return DataLoader(self.workload.train_set(), batch_size=batches.shape[1], sampler=batches.flatten().tolist())

    def backward(self, model: nn.Module, batch: Sequence[Tensor], worker: int = 0) -> Tensor:
        """One gradient. A slow worker then sleeps for a multiple of the processor time that it took."""
        started = time.thread_time()
        loss = self.workload.loss(model, batch)
        loss.backward()
        if self.slowdown > 1 and worker == self.workers - 1:
            time.sleep((self.slowdown - 1) * (time.thread_time() - started))
        return loss


def mlp(width: int) -> Workload:
    """The reference workload at another width."""

    def model() -> nn.Module:
        hidden = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))

    return replace(REFERENCE, model=model)


def sgd(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def weight_bytes(workload: Workload) -> int:
    with torch.device("meta"):
        return sum(parameter.nbytes for parameter in workload.model().parameters())
