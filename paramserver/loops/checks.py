"""Refuses, with the remedy, what would otherwise train wrongly without a word."""

import math
import time
import warnings
import weakref
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import internals, numerics
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.tensors.optimizers import Optimizers
from paramserver.server.training_state import TrainingState
from paramserver.worker.loops.experiment.script_files import current_line
from paramserver.worker.loops.watch.gradient_edits import living
from paramserver.worker.loops.watch.turn import OR_PARALLEL

_LOOK_EVERY = 30.0
"""Seconds. A look through all objects takes about a twentieth of one."""

_FEW_SKIPS = 4

_ACCUMULATING = (
    "To accumulate k batches, multiply batch_size by k and pass the old size as run.batches(loader, max_share=...). "
    f"Then call run.step(loss) in every turn, and do not divide the loss by k. {OR_PARALLEL}"
)


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def checked_model(model: Any) -> ModelTensors:
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"The model must be a torch.nn.Module, and is a {type(model).__name__}. Put several in an nn.ModuleDict."
        )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise UsageError(
                f"{name or 'The model'} has max_norm, which rewrites weights in a worker's forward pass, where the "
                "server never sees it. Drop max_norm, and call weight.data.renorm_(2, 0, limit) from "
                "optimizer.register_step_post_hook(...)."
            )
        if isinstance(module, nn.parallel.DistributedDataParallel) and module.process_group.size() > 1:
            raise UsageError("The model is wrapped in DistributedDataParallel. Pass the model itself to join().")
    if any(hasattr(parameter, "grad_sample") for parameter in model.parameters()):
        raise UsageError(
            "The model keeps a gradient for each sample, as Opacus does for private training. Only their mean "
            "reaches the server, unclipped, so the result would not be private. Train it without join()."
        )
    return ModelTensors(model)


def checked_state(model: Any, optimizer: Any, step_scheduler: Any, clip_norm: Any, state: Any) -> TrainingState:
    tensors = checked_model(model)
    optimizers, schedulers = as_list(optimizer), as_list(step_scheduler)
    if not optimizers:
        raise UsageError("join() needs an optimizer, or a list of them, such as torch.optim.Adam(model.parameters()).")
    for scheduler in schedulers:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise UsageError(
                "ReduceLROnPlateau needs a metric, so it cannot be the step_scheduler. Pass state={'scheduler': "
                "scheduler}, and call scheduler.step(run.loss) after each epoch."
            )
        if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
            raise UsageError(f"step_scheduler must be a learning-rate scheduler, and is a {type(scheduler).__name__}.")
        if hasattr(scheduler, "optimizer") and not any(scheduler.optimizer is each for each in optimizers):
            raise UsageError("step_scheduler belongs to an optimizer that was not given to join(). Give that one.")
    if clip_norm is not None and not (isinstance(clip_norm, Real) and 0 < float(clip_norm) <= math.inf):
        raise UsageError(f"clip_norm must be a number above 0, or None, and is {clip_norm!r}.")
    if state is not None and not isinstance(state, dict):
        raise UsageError("state must be a dict, such as {'scheduler': scheduler, 'best': 0.0}.")
    limit = None if clip_norm is None else float(clip_norm)
    return TrainingState(tensors, Optimizers(tensors, optimizers), schedulers, limit, {} if state is None else state)


class OptimizerCheck:
    """Warns of optimizers and schedulers on the model that `join` was not given."""

    def __init__(self, store: TrainingState) -> None:
        self._store = store
        self._looked = -math.inf
        self._frozen: list[int] = []
        self._earlier: weakref.WeakSet[Optimizer] | None = None
        """Those from before the first loop, which may have served an earlier stage of the script."""

    def warn(self) -> None:
        """Before each loop. A new optimizer usually comes with unfreezing, so that is always worth a look."""
        store, now = self._store, time.perf_counter()
        if (frozen := store.frozen()) == self._frozen and now - self._looked < _LOOK_EVERY:
            return
        self._looked, self._frozen = now, frozen
        found: list[Any] = living(Optimizer, LRScheduler)
        for problem in filter(None, (self._of_optimizers(found), self._of_schedulers(found))):
            warnings.warn(problem, stacklevel=3)

    def _of_optimizers(self, found: list[Any]) -> str | None:
        model, ours = self._store.model, self._store.optimizers.all
        # A wrapper such as Lookahead shares its groups with the optimizer inside it.
        groups = {id(group) for group in self._store.optimizers.param_groups}
        others = [each for each in found if isinstance(each, Optimizer) and not any(each is own for own in ours)]
        if self._earlier is None:
            self._earlier = weakref.WeakSet(others)
        untrained = set(model.parameters) - self._store.trained() - set(self._frozen)
        for other in others:
            strange = [group for group in getattr(other, "param_groups", ()) if id(group) not in groups]
            held = {model.index_of(parameter) for group in strange for parameter in group["params"]} - {None}
            if any(inner is own for inner in vars(other).values() for own in ours):
                return (
                    f"The {type(other).__name__} around this optimizer was not given to join(), so what it adds to a "
                    f"step is left out. Pass it in place of the one inside it. {OR_PARALLEL}"
                )
            if held & untrained if other in self._earlier else held:
                return (
                    f"The {type(other).__name__} on this model was not given to join(), so it takes no steps. Pass "
                    "every optimizer in one list. To train more parameters later, call optimizer.add_param_group(...) "
                    "in place of making a new optimizer."
                )
        return None

    def _of_schedulers(self, found: list[Any]) -> str | None:
        store = self._store
        known = _with_children([*store.schedulers, *store.state.values()])
        for scheduler in found:
            ours = any(getattr(scheduler, "optimizer", None) is each for each in store.optimizers.all)
            if ours and isinstance(scheduler, LRScheduler) and not any(scheduler is each for each in known):
                return (
                    f"The {type(scheduler).__name__} on this optimizer was not given to join(). If it steps with each "
                    "batch, pass step_scheduler=scheduler. If it steps with each epoch, pass state={'scheduler': "
                    "scheduler}, so that a resumed run keeps its rate."
                )
        return None


def _with_children(schedulers: Sequence[Any]) -> list[Any]:
    return [each for top in schedulers for each in (top, *_with_children(getattr(top, internals.INNER_SCHEDULERS, ())))]


def _gradients(model: ModelTensors) -> list[Tensor]:
    return [gradient for index in model.parameters if (gradient := model[index].grad) is not None]


def unanswered_turn(model: ModelTensors) -> UsageError:
    remedy = _ACCUMULATING if _gradients(model) else "To leave a batch out, call run.skip() before the `continue`."
    return UsageError(f"A turn of the loop ended without run.step(loss). {remedy}")


class Skips:
    """Warns of a loop that calls `skip` where it means to accumulate: it throws away half its gradients or more."""

    def __init__(self, model: ModelTensors) -> None:
        self._model = model
        self.turns = self._discarded = 0
        self._warned = False

    def skipped(self) -> str | None:
        self.turns += 1
        if self._warned or not (gradients := _gradients(self._model)) or not all(map(numerics.finite, gradients)):
            return None
        self._discarded += 1
        if self._discarded < _FEW_SKIPS or 2 * self._discarded < self.turns:
            return None
        self._warned = True
        return f"{current_line()}: run.skip() throws away the gradient of most turns. {_ACCUMULATING}"


def advice_on_failure(*, not_finite: bool, split: bool) -> str:
    """`split` says that a turn gets only part of a batch."""
    usual = "Look at the data, the script and the learning rate."
    if not split:
        return usual
    if not_finite:
        return (
            f"{usual} If it trains on whole batches, its loss may be a mean over nothing in this share, as with "
            "ignore_index or a mask. Pass that mean's denominator: run.step(loss, weight=(labels != -100).sum())."
        )
    return (
        f"{usual} If it trains on whole batches, the cause is that a turn gets only a share, whose size varies. For "
        "pairs of samples, a fixed batch size or a state that goes from batch to batch, keep the plain loop, with "
        "paramserver.parallel(model) in place of join()."
    )
