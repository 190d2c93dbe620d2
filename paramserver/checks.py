"""Refuses, with the remedy, what would otherwise train wrongly without a word."""

import gc
import math
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from paramserver.protocol.errors import UsageError
from paramserver.protocol.model import ModelTensors
from paramserver.protocol.optimizers import Optimizers
from paramserver.server.store import Store

Found = TypeVar("Found")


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
    return ModelTensors(model)


def checked_store(model: Any, optimizer: Any, step_scheduler: Any, clip_norm: Any, state: Any) -> Store:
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
    return Store(tensors, Optimizers(tensors, optimizers), schedulers, limit, {} if state is None else state)


def _living(kind: type[Found]) -> list[Found]:
    """Neither an optimizer nor a model knows what was built on it, so the only way to find out is to look."""
    kinds, unvisited = set(), [kind]
    while unvisited:
        kinds.add(each := unvisited.pop())
        unvisited += each.__subclasses__()
    # Every instance refers to its class.
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]


def warn_of_stray_schedulers(store: Store) -> None:
    if not any("initial_lr" in group for group in store.optimizers.param_groups) and not _living(ReduceLROnPlateau):
        return
    known = _with_children([*store.schedulers, *store.state.values()])
    for scheduler in _living(LRScheduler):
        ours = any(getattr(scheduler, "optimizer", None) is each for each in store.optimizers.all)
        if ours and not any(scheduler is each for each in known):
            warnings.warn(
                f"The {type(scheduler).__name__} on this optimizer was not given to join(). If it steps with each "
                "batch, pass step_scheduler=scheduler. If it steps with each epoch, pass state={'scheduler': "
                "scheduler}, so that a resumed run keeps its rate.",
                stacklevel=4,
            )
            return


def _with_children(schedulers: Sequence[Any]) -> list[Any]:
    return [each for top in schedulers for each in (top, *_with_children(getattr(top, "_schedulers", ())))]


def refuse_scaled_gradients() -> None:
    if any(scaler.is_enabled() and scaler._scale is not None for scaler in _living(torch.amp.GradScaler)):
        raise UsageError(
            "A GradScaler has scaled the loss, and the server would step with the scaled gradients. Drop the scaler, "
            "and use torch.autocast with dtype=torch.bfloat16, which needs none."
        )
