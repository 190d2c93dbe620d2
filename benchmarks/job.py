"""What is trained. Every contender gets the same weights, batches and schedule from here."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from benchmarks import paced
from benchmarks.workloads import Workload

UNLIMITED = 0
LOCAL_STEPS = 50

Listener = Callable[[int], None]


@dataclass(frozen=True, kw_only=True)
class Machines:
    machines: int = 2  # The processes that compute. With a link, each is on a host of its own.
    mbit: int | None = None  # Each host's link. None puts every process on one machine.
    burst: int | None = None  # See testbed.lan.
    slowdown: float = 1  # How many times slower the last machine of a paced workload is.
    swing: float = 0  # By how much each machine's time for a paced step differs from its usual one, at most.

    def slowness(self, machine: int) -> dict[str, str]:
        """For that machine's environment."""
        usual = {paced.SLOWNESS: str(self.slowdown if machine == self.machines - 1 else 1)}
        return usual | ({paced.SWING: f"{self.swing} {machine}"} if self.swing else {})


@dataclass(frozen=True)
class Job(Machines):
    workload: Workload
    steps: int
    warmup: int  # The first steps, which are not timed.
    seed: int = 0
    snapshot_every: int | None = None  # Steps between the points of the accuracy curve.
    mark_every: int = 1  # Steps between time stamps, which take memory in the server's process.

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

    def even_shares(self, machine: int) -> Tensor:
        return self.batches().tensor_split(self.machines, dim=1)[machine]

    def loader(self, batches: Tensor) -> DataLoader[Any]:
        return DataLoader(self.workload.train_set(), batch_size=batches.shape[1], sampler=batches.flatten().tolist())

    def backward(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        loss = self.workload.loss(model, batch)
        loss.backward()
        return loss

    def loop(self, model: nn.Module, optimizer: torch.optim.Optimizer, batches: Tensor) -> Iterator[int]:
        """The plain training loop, which yields the number of steps done after each."""
        schedule = self.schedule(optimizer)
        for step, batch in enumerate(self.loader(batches), 1):
            self.backward(model, batch)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            yield step
