"""The canonical training state: the script's own model, optimizers and schedulers."""

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from paramserver.protocol.messages import Hyperparameters
from paramserver.protocol.tensors.average import Totals
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.tensors.optimizers import Optimizers


@dataclass
class TrainingState:
    model: ModelTensors
    optimizers: Optimizers
    schedulers: Sequence[LRScheduler]
    """Stepped once a step."""
    clip_norm: float | None
    state: dict[str, Any]
    version: int = 0
    totals: Totals = field(default_factory=Totals)
    extras: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    """Tensors that a mode keeps beside the weights, and that belong in a checkpoint."""

    def frozen(self) -> list[int]:
        return [index for index in self.model.parameters if not self.model[index].requires_grad]

    def trained(self) -> set[int]:
        return {index for group in self.optimizers.groups() for index in group if self.model[index].requires_grad}

    def advance_schedules(self, steps: int) -> None:
        for _ in range(steps):
            for scheduler in self.schedulers:
                scheduler.step()

    def rates_ahead(self, offsets: Sequence[int]) -> list[Hyperparameters]:
        """The optimizers' settings this many steps from now, each as a change from the one before."""
        now = self.optimizers.hyperparameters()
        if not self.schedulers or offsets[-1] <= 0:
            return [now] + [[]] * (len(offsets) - 1)
        states = [copy.deepcopy(scheduler.state_dict()) for scheduler in self.schedulers]
        changes: list[Hyperparameters] = []
        previous: Hyperparameters = [{}] * len(now)
        step = 0
        for offset in offsets:
            # With own_data a lease may run past the data, and so past the end of a schedule such as OneCycleLR.
            with contextlib.suppress(ValueError):
                self.advance_schedules(offset - step)
            step, current = max(step, offset), self.optimizers.hyperparameters()
            changes.append([dict(new.items() - old.items()) for new, old in zip(current, previous, strict=True)])
            previous = current
        for scheduler, state in zip(self.schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        self.optimizers.adopt(now)
        return changes
