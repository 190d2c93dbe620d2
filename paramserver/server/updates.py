"""How each mode turns the average of its pushes into new weights."""

import torch
from torch import Tensor

from paramserver.core.modes import Mode, Pushes
from paramserver.protocol.errors import Error
from paramserver.protocol.tensors import buckets, devices, internals
from paramserver.protocol.tensors.average import Totals
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.protocol.tensors.optimizers import is_stock
from paramserver.protocol.transport import shared_memory
from paramserver.protocol.transport.memory import Bucket
from paramserver.server.publisher import Changed
from paramserver.server.training_state import TrainingState

OUTER_RATE = 1.0
OUTER_MOMENTUM = 0.5
PLAIN_EXCHANGES = 3
"""The first moves are the largest, and momentum from them overshoots: it cost a small transformer 3% of its loss."""


class UpdateRule:
    """Training alone: one step of the script's optimizer."""

    shared_weights: Bucket | None = None
    overlaps_workers = False
    """Whether the server steps while workers compute, and so needs cores of its own."""

    def __init__(self, store: TrainingState) -> None:
        self.store = store

    def begin_loop(self) -> None:
        """The script has had the model."""
        # A gradient that it left behind would be stepped whenever the workers send none.
        self.store.model.model.zero_grad()

    def movable(self) -> set[int]:
        """The parameters that a push may be for."""
        return self.store.trained()

    def served(self, index: int) -> Tensor:
        """The value that workers should compute on."""
        return self.store.model[index].detach()

    def edited(self, index: int) -> None:
        """The script has changed this tensor between loops."""

    def close(self) -> None:
        pass

    def update(
        self, means: dict[int, Tensor], totals: Totals, *, steps: int, version: int, look_ahead: bool = False
    ) -> Changed:
        """The one place where the training state moves on."""
        changes = self.apply(means, look_ahead)
        self.store.advance_schedules(steps)
        self.store.version = version
        self.store.totals.merge(totals.sums)
        return changes

    def apply(self, means: dict[int, Tensor], look_ahead: bool) -> Changed:
        self.store.optimizers.step(means, self.store.clip_norm)
        return {}


class PublishedRule(UpdateRule):
    """`sync`: the same step, which also finds what workers must be sent."""

    def __init__(self, store: TrainingState) -> None:
        super().__init__(store)
        self._fingerprints: dict[int, bytes] = {}
        """Of the tensors that only a hook could have changed, as the last step left them."""

    def begin_loop(self) -> None:
        super().begin_loop()
        self._fingerprints = {}

    def apply(self, means: dict[int, Tensor], look_ahead: bool) -> Changed:
        model, optimizers = self.store.model, self.store.optimizers
        changes = self._foreseen(means)
        # A hook can change anything, such as a frozen target network, so the only way to know is to look.
        others = [i for i in range(len(model)) if changes.get(i, True) is not None] if optimizers.hooked else []
        before = {index: self._fingerprints.get(index) or devices.fingerprint(model[index]) for index in others}
        super().apply(means, look_ahead)
        self._fingerprints = {index: devices.fingerprint(model[index]) for index in others}
        return changes | {index: None for index in others if self._fingerprints[index] != before[index]}

    def _foreseen(self, means: dict[int, Tensor]) -> Changed:
        changes: Changed = {}
        for optimizer in self.store.optimizers.all:
            # torch's own optimizers leave a parameter with no gradient alone. Others need not.
            stock = is_stock(optimizer)
            for group in optimizer.param_groups:
                by_row = stock and not group.get("momentum") and not group.get("weight_decay")
                for parameter in group["params"]:
                    index = self.store.model.index_of(parameter)
                    assert index is not None
                    if (mean := means.get(index)) is not None:
                        rows_only = by_row and mean.is_sparse and changes.get(index, True) is not None
                        changes[index] = internals.sparse_indices(mean)[0].unique() if rows_only else None
                    elif not stock and parameter.requires_grad:
                        changes[index] = None
        return changes


class LookAheadRule(PublishedRule):
    """`async`: the same step, but workers get a guess at the weights that their gradient will meet."""

    overlaps_workers = True

    def __init__(self, store: TrainingState) -> None:
        super().__init__(store)
        self._ahead: dict[int, Tensor] = {}

    def served(self, index: int) -> Tensor:
        return self._ahead[index] if index in self._ahead else super().served(index)

    def edited(self, index: int) -> None:
        self._ahead.pop(index, None)

    def apply(self, means: dict[int, Tensor], look_ahead: bool) -> Changed:
        earlier, self._ahead = self._ahead, {}
        for index, mean in means.items():
            if look_ahead and not mean.is_sparse:
                weight = self.store.model[index].detach()
                self._ahead[index] = earlier[index].copy_(weight) if index in earlier else weight.clone()
        changes = super().apply(means, look_ahead)
        for index, previous in self._ahead.items():
            previous.lerp_(self.store.model[index].detach(), 2.0)
        return changes | dict.fromkeys(earlier)


class OuterRule(UpdateRule):
    """`local`: a Nesterov step along the mean of the workers' moves."""

    def movable(self) -> set[int]:
        return set(self.store.model.parameters) if self.store.optimizers.hooked else super().movable()

    def edited(self, index: int) -> None:
        self.store.extras.get("outer momentum", {}).pop(index, None)

    def apply(self, means: dict[int, Tensor], look_ahead: bool) -> Changed:
        momenta = self.store.extras.setdefault("outer momentum", {})
        changes: Changed = {}
        for index, move in means.items():
            weight = self.store.model[index].detach()
            if move.is_sparse:
                # Momentum would move every row that was ever touched, in every round.
                weight.add_(move.to(weight.dtype))
                changes[index] = internals.sparse_indices(move)[0].unique()
                continue
            changes[index] = None
            # Momentum would carry weights past a clamp, and away from their moving average. A plain mean does not.
            constrained = self.store.optimizers.post_hooked or not self.store.model[index].requires_grad
            if constrained or self.store.version < PLAIN_EXCHANGES:
                weight.add_(move)
                continue
            if index not in momenta:
                momenta[index] = torch.zeros_like(weight)
            momentum = momenta[index].mul_(OUTER_MOMENTUM).add_(move)
            weight.add_(move.add_(momentum, alpha=OUTER_MOMENTUM), alpha=OUTER_RATE)
        return changes


class SharedMemoryRule(UpdateRule):
    """`hogwild`: the parameters live in shared memory, where workers step them."""

    def __init__(self, store: TrainingState) -> None:
        super().__init__(store)
        if not shared_memory.network():
            raise Error("hogwild needs Linux's shared memory. Use --mode async on this system.")
        items = [Item(index, SET, (store.model[index],)) for index in store.model.parameters]
        self.shared_weights = buckets.pack(items, shared_memory.Pool(smallest=0))
        if not self.shared_weights.segment:
            raise Error(
                f"hogwild needs room for the model in {shared_memory.DIRECTORY}. Make room, or use --mode async."
            )
        store.model.alias(self.shared_weights)

    def begin_loop(self) -> None:
        self.store.model.bring_back()

    def apply(self, means: dict[int, Tensor], look_ahead: bool) -> Changed:
        return {}

    def close(self) -> None:
        self.store.model.unalias()


def rule_for(mode: Mode, store: TrainingState) -> UpdateRule:
    rules = {Pushes.GRADIENTS: PublishedRule, Pushes.MOVES: OuterRule, Pushes.NOTHING: SharedMemoryRule}
    return (LookAheadRule if mode.stale else rules[mode.pushes])(store)
