"""The training state as a checkpoint holds it, and back again. Tensors go by name, never by position."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paramserver.checkpoint.plain import from_plain, restored, to_plain
from paramserver.protocol.errors import Error
from paramserver.protocol.manifest import model_difference
from paramserver.protocol.messages import TensorSpec
from paramserver.protocol.tensors import buckets, internals
from paramserver.protocol.tensors.average import Totals
from paramserver.protocol.tensors.model import plain_names
from paramserver.server.training_state import TrainingState
from paramserver.worker.loops import seeding


class BeforeUpdate:
    """What a turn in this process changes before it steps, as it was before the update's first turn."""

    def __init__(self, store: TrainingState) -> None:
        self._store = store
        self.buffers = {index: store.model[index].detach().clone() for index in store.model.buffers}
        self.refresh()

    def refresh(self) -> None:
        self.random = seeding.capture()
        self.state = dict(self._store.state)
        for index, kept in self.buffers.items():
            buffer = self._store.model[index].detach()
            self.buffers[index] = kept.copy_(buffer) if kept.shape == buffer.shape else buffer.clone()


def capture(store: TrainingState, *, copy_weights: bool, before: BeforeUpdate | None = None) -> dict[str, Any]:
    """Without `copy_weights`, the weights and the optimizer's tensors are the live ones."""
    earlier = {id(store.model[index]): kept for index, kept in before.buffers.items()} if before else {}
    names = [spec.name for spec in store.model.manifest]
    extras = {kind: {names[index]: tensor for index, tensor in kept.items()} for kind, kept in store.extras.items()}
    return {
        "model": _weights(store, copy_weights, earlier),
        "frozen": [names[index] for index in store.frozen()],
        "optimizers": [_optimizer(store, optimizer, copy_weights) for optimizer in store.optimizers.all],
        "schedulers": to_plain(
            [_scheduler(scheduler.state_dict()) for scheduler in store.schedulers], "step_scheduler"
        ),
        "state": capture_state(before.state if before else store.state),
        "extras": to_plain(extras, "extras", copy_tensors=copy_weights),
        "random": to_plain(before.random if before else seeding.capture(), "the random state"),
        "version": store.version,
        "totals": dict(store.totals.sums),
    }


def _scheduler(state: dict[str, Any]) -> dict[str, Any]:
    """Without the functions that it was made with, which older releases of torch count as SWALR's state."""
    kept = {name: value for name, value in state.items() if not inspect.isfunction(value)}
    inner = internals.INNER_SCHEDULERS
    return kept | {inner: list(map(_scheduler, kept[inner]))} if inner in kept else kept


def capture_state(state: dict[str, Any]) -> dict[str, Any]:
    values = {key: value.state_dict() if hasattr(value, "state_dict") else value for key, value in state.items()}
    plain: dict[str, Any] = to_plain(values, "state")
    return plain


def _weights(store: TrainingState, copy: bool, replaced: Mapping[int, Tensor]) -> dict[str, Any]:
    weights = store.model.model.state_dict(keep_vars=True)
    copies: dict[int, Any] = {}
    for name, value in weights.items():
        # Tied weights stay one tensor.
        if id(value) not in copies:
            copies[id(value)] = to_plain(replaced.get(id(value), value), name, copy_tensors=copy)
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


def check_fits(store: TrainingState, saved: dict[str, Any], path: Path) -> None:
    """Raise unless the checkpoint is of this model and these optimizers."""
    difference = model_difference(_specs(_weights(store, False, {})), _specs(saved["model"]), "there", "in this script")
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
        if arrived:
            _add_groups(store, optimizer, kept["names"])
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
        seeding.restore(from_plain(saved["random"]))


def _add_groups(store: TrainingState, optimizer: Optimizer, saved: list[list[str]]) -> None:
    """Add those that skipped code would have added, each in its place among those that the script has added."""
    indices = {spec.name: index for index, spec in enumerate(store.model.manifest)}
    held = {name for group in _group_names(store, optimizer) for name in group}
    for place, group in enumerate(saved):
        if group and held.isdisjoint(group):
            store.optimizers.add_group(optimizer, [indices[name] for name in group])
            optimizer.param_groups.insert(place, optimizer.param_groups.pop())
    if list(map(set, _group_names(store, optimizer)))[: len(saved)] != list(map(set, saved)):
        raise Error(
            f"The {type(optimizer).__name__} has other parameter groups here than it had when the checkpoint was "
            "written. Use the script that wrote it, or another --run-dir."
        )


def _restore_optimizer(optimizer: Optimizer, groups: list[list[str]], kept: dict[str, Any]) -> None:
    """Groups that the checkpoint lacks stay as they are, and those that the script has yet to add are left out."""
    state, live = from_plain(kept["state_dict"]), optimizer.state_dict()
    saved = {
        frozenset(names): (names, group) for names, group in zip(kept["names"], state["param_groups"], strict=True)
    }
    by_position: dict[int, int] = {}
    for here, group in zip(groups, live["param_groups"], strict=True):
        if frozenset(here) not in saved:
            continue
        there, values = saved[frozenset(here)]
        ids = dict(zip(there, values["params"], strict=True))
        by_position |= {at: ids[name] for at, name in zip(group["params"], here, strict=True)}
        own = {key: group[key] for key in ("params", "param_names", "fused", "foreach", "capturable") if key in group}
        group.clear()
        group.update({key: value for key, value in values.items() if key != "param_names"} | own)
    # An optimizer may keep state under keys of its own, beside each parameter's.
    others = {key: value for key, value in state["state"].items() if not isinstance(key, int)}
    moments = {at: state["state"][then] for at, then in by_position.items() if then in state["state"]}
    optimizer.state.clear()
    optimizer.load_state_dict(state | {"state": others | moments, "param_groups": live["param_groups"]})
