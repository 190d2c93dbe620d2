"""What a worker does with its gradients in each mode."""

from collections.abc import Collection

from torch import Tensor

from paramserver.core.modes import MODES, Pushes
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import numerics
from paramserver.protocol.tensors.average import Average
from paramserver.protocol.tensors.optimizers import Optimizers
from paramserver.protocol.transport.memory import Bucket
from paramserver.worker.loops.replica import Replica


class Routine:
    """`sync` and `async`: push the gradients."""

    takes_steps = False

    def __init__(self, replica: Replica, optimizers: Optimizers | None, clip_norm: float | None) -> None:
        self.replica = replica
        self.optimizers = optimizers
        self.clip_norm = clip_norm
        self.average = Average()

    def connect(self, weights: Bucket | None) -> None:
        """A new connection has begun."""

    def enter_loop(self, groups: list[list[int]]) -> None:
        pass

    def exit_loop(self) -> None:
        self.rewind()

    def held_for_server(self) -> list[int]:
        """The parameters that this worker holds a copy of, which only the server may change for good."""
        return self.replica.model.parameters

    def stepped(self) -> Collection[int]:
        """The parameters that `end_turn` and `rewind` may change."""
        return ()

    def begin(self) -> None:
        """The lease's weights are in the model."""
        self.average.take()

    def collect(self, gradients: dict[int, Tensor], weight: float) -> None:
        self.average.add(gradients, weight)

    def end_turn(self) -> bool:
        """False if the turn's gradient was not finite, and the lease cannot go on."""
        return True

    def result(self) -> dict[int, Tensor]:
        return self.average.take()

    def rewind(self) -> None:
        """Return the model to what the server last sent."""


class OwnSteps(Routine):
    """A routine in which the worker's own optimizer steps. Its state stays on this worker."""

    takes_steps = True

    def enter_loop(self, groups: list[list[int]]) -> None:
        assert self.optimizers
        if not self.optimizers.match_groups(groups):
            raise UsageError(
                "This worker's optimizer has other parameter groups than the server's, and in this mode it takes "
                "steps of its own. Give both the same groups before join(), and unfreeze with requires_grad_()."
            )

    def end_turn(self) -> bool:
        assert self.optimizers
        if not self.average.weight:
            return True
        gradients = self.average.take()
        if not all(map(numerics.finite, gradients.values())):
            return False
        self.step(self.optimizers, gradients)
        return True

    def step(self, optimizers: Optimizers, gradients: dict[int, Tensor]) -> None:
        optimizers.step(gradients, self.clip_norm)


class LocalSteps(OwnSteps):
    """`local`: push how far the steps moved the weights."""

    def __init__(self, replica: Replica, optimizers: Optimizers | None, clip_norm: float | None) -> None:
        super().__init__(replica, optimizers, clip_norm)
        self._start: dict[int, Tensor] = {}
        self._sparse: dict[int, bool] = {}

    def stepped(self) -> Collection[int]:
        assert self.optimizers
        return self.replica.model.parameters if self.optimizers.hooked else self.replica.trained

    def begin(self) -> None:
        super().begin()
        self._start = {index: self.replica.model[index].detach().clone() for index in self.stepped()}
        self._sparse = {}

    def step(self, optimizers: Optimizers, gradients: dict[int, Tensor]) -> None:
        for index, gradient in gradients.items():
            self._sparse[index] = gradient.is_sparse and self._sparse.get(index, True)
        super().step(optimizers, gradients)

    def result(self) -> dict[int, Tensor]:
        model = self.replica.model
        moves = {
            index: model[index].detach() - start
            for index, start in self._start.items()
            # A hook, or an optimizer of the script's own, can move a parameter that had no gradient.
            if index in self._sparse or not numerics.identical(start, model[index].detach())
        }
        return {index: move.to_sparse(1) if self._sparse.get(index) else move for index, move in moves.items()}

    def rewind(self) -> None:
        for index, start in self._start.items():
            self.replica.model[index].detach().copy_(start)
        self._start = {}


class SharedSteps(OwnSteps):
    """`hogwild`: step the server's own memory, with no lock."""

    def connect(self, weights: Bucket | None) -> None:
        assert weights
        self._weights = weights

    def enter_loop(self, groups: list[list[int]]) -> None:
        super().enter_loop(groups)
        self.replica.model.alias(self._weights)

    def exit_loop(self) -> None:
        # Every process runs the code between loops, and only the server's edits may reach the weights.
        self.replica.model.unalias()

    def held_for_server(self) -> list[int]:
        return []

    def step(self, optimizers: Optimizers, gradients: dict[int, Tensor]) -> None:
        if strayed := self.replica.model.strayed():
            raise UsageError(
                f"The loop assigned to {self.replica.model.manifest[strayed[0]].name}.data, which takes it out of "
                "hogwild's shared memory. Change it in place, as in weight.data.clamp_(...) or copy_(...)."
            )
        super().step(optimizers, gradients)

    def result(self) -> dict[int, Tensor]:
        return {}


def routine_for(mode: str) -> type[Routine]:
    return {Pushes.GRADIENTS: Routine, Pushes.MOVES: LocalSteps, Pushes.NOTHING: SharedSteps}[MODES[mode].pushes]
