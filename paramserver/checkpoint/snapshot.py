"""The training state as a checkpoint holds it, and back again. Tensors go by name, never by position."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from paramserver.checkpoint.plain import from_plain, restored, to_plain
from paramserver.protocol.errors import Error
from paramserver.protocol.manifest import model_difference
from paramserver.protocol.messages import TensorSpec
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.average import Totals
from paramserver.protocol.tensors.model import plain_names
from paramserver.server.state import TrainingState


def capture(store: TrainingState, *, copy_weights: bool) -> dict[str, Any]:
    """Without `copy_weights`, the weights and the optimizer's tensors are the live ones."""
    names = [spec.name for spec in store.model.manifest]
    extras = {kind: {names[index]: tensor for index, tensor in kept.items()} for kind, kept in store.extras.items()}
    return {
        "model": _weights(store, copy_weights),
        "frozen": [names[index] for index in store.frozen()],
        "optimizers": [_optimizer(store, optimizer, copy_weights) for optimizer in store.optimizers.all],
        "schedulers": to_plain([scheduler.state_dict() for scheduler in store.schedulers], "step_scheduler"),
        "state": capture_state(store.state),
        "extras": to_plain(extras, "extras", copy_tensors=copy_weights),
        "random": to_plain(_random_state(), "the random state"),
        "version": store.version,
        "totals": dict(store.totals.sums),
    }


def capture_state(state: dict[str, Any]) -> dict[str, Any]:
    values = {key: value.state_dict() if hasattr(value, "state_dict") else value for key, value in state.items()}
    plain: dict[str, Any] = to_plain(values, "state")
    return plain


def _weights(store: TrainingState, copy: bool) -> dict[str, Any]:
    weights = store.model.model.state_dict(keep_vars=True)
    copies: dict[int, Any] = {}
    for name, value in weights.items():
        # Tied weights stay one tensor.
        if id(value) not in copies:
            copies[id(value)] = to_plain(value, name, copy_tensors=copy)
    return {plain: copies[id(weights[name])] for name, plain in plain_names(weights).items()}


def _optimizer(store: TrainingState, optimizer: Optimizer, copy: bool) -> dict[str, Any]:
    state = optimizer.state_dict()
    return {
        "class": type(optimizer).__name__,
        "names": _group_names(store, optimizer),
        "state_dict": to_plain(state, "the optimizer's state", copy_tensors=copy)
        | {"param_groups": to_plain(state["param_groups"], "the optimizer's param_groups")},
    }


def _group_names(store: TrainingState, optimizer: Optimizer) -> list[list[str]]:
    names = {id(store.model[index]): store.model.manifest[index].name for index in store.model.parameters}
    return [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]


def _random_state() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }


def check_fits(store: TrainingState, saved: dict[str, Any], path: Path) -> None:
    """Raise unless the checkpoint is of this model and these optimizers."""
    difference = model_difference(_specs(_weights(store, False)), _specs(saved["model"]), "there", "in this script")
    ours = [type(optimizer).__name__ for optimizer in store.optimizers.all]
    theirs = [optimizer["class"] for optimizer in saved["optimizers"]]
    if not difference and ours != theirs:
        difference = f"the optimizer is {', '.join(theirs)} there and {', '.join(ours)} in this script"
    if not difference and len(saved["schedulers"]) != len(store.schedulers):
        difference = f"there are {len(saved['schedulers'])} step schedulers there and {len(store.schedulers)} here"
    for optimizer, kept in zip(store.optimizers.all, [] if difference else saved["optimizers"], strict=False):
        # Either may have groups that the other has yet to add.
        for here, there in zip(_group_names(store, optimizer), kept["names"], strict=False):
            if misplaced := sorted(set(here) ^ set(there)):
                difference = f"{misplaced[0]} is in another parameter group there"
    if difference:
        raise Error(f"{path} is from another script: {difference}. Use that script, or another --run-dir.")


def _specs(weights: dict[str, Any]) -> list[TensorSpec]:
    return [
        TensorSpec(name, buckets.NAMES.get(value.dtype, "?"), tuple(value.shape), False)
        for name, value in sorted(weights.items())
        if isinstance(value, Tensor)
    ]


def restore(store: TrainingState, saved: dict[str, Any], *, arrived: bool) -> None:
    """`arrived` says that the script is where the checkpoint was taken.

    Before that, code that will run again may be about to add parameter groups, so none are added for it.
    """
    model = store.model
    weights = model.model.state_dict()
    for name, plain in plain_names(weights).items():
        value = saved["model"].get(plain, weights[name])
        weights[name] = value if isinstance(value, Tensor) else from_plain(value)
    model.model.load_state_dict(weights)
    indices = {spec.name: index for index, spec in enumerate(model.manifest)}
    frozen = set(saved["frozen"])
    for index in model.parameters:
        model[index].requires_grad_(model.manifest[index].name not in frozen)
    for scheduler, kept in zip(store.schedulers, saved["schedulers"], strict=True):
        scheduler.load_state_dict(from_plain(kept))
    for optimizer, kept in zip(store.optimizers.all, saved["optimizers"], strict=True):
        for group in kept["names"][len(optimizer.param_groups) :] if arrived else []:
            optimizer.add_param_group({"params": [model[indices[name]] for name in group]})
        _restore_optimizer(optimizer, _group_names(store, optimizer), kept)
    for key, kept in saved["state"].items():
        if hasattr(store.state.get(key), "load_state_dict"):
            store.state[key].load_state_dict(from_plain(kept))
        else:
            store.state[key] = restored(store.state.get(key), from_plain(kept))
    store.extras.clear()
    for kind, kept in saved["extras"].items():
        store.extras[kind] = {
            indices[name]: tensor.to(model[indices[name]].device, copy=True) for name, tensor in kept.items()
        }
    store.version, store.totals = saved["version"], Totals(saved["totals"])
    if arrived:
        _restore_random(from_plain(saved["random"]))


def _restore_optimizer(optimizer: Optimizer, groups: list[list[str]], kept: dict[str, Any]) -> None:
    if len(groups) != len(kept["names"]):
        return
    optimizer.state.clear()
    state = from_plain(kept["state_dict"])
    for group, here, there, live in zip(
        state["param_groups"], groups, kept["names"], optimizer.param_groups, strict=True
    ):
        ids = dict(zip(there, group["params"], strict=True))
        group["params"] = [ids[name] for name in here]
        group.update({choice: live[choice] for choice in ("fused", "foreach", "capturable") if choice in live})
    optimizer.load_state_dict(state)


def _restore_random(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    if torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
