"""Names each setting that the script has changed since its run began, and that the checkpoint overrides.

The checkpoint's present values cannot tell, since schedules move them. So it keeps those that the script began with.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.protocol.text import printable
from paramserver.server.training_state import TrainingState

log = logging.getLogger("paramserver")

Values = dict[str, Any]
"""By the name that the user is told."""

_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable", "base_lrs")
_LONGEST = 100
_MOST_NAMED = 20


def of_optimizers(store: TrainingState) -> Values:
    return _of_groups([(type(each).__name__, each.param_groups) for each in store.optimizers.all])


def _of_groups(optimizers: list[tuple[str, list[dict[str, Any]]]]) -> Values:
    values: Values = {}
    for number, (kind, groups) in enumerate(optimizers):
        for place, group in enumerate(groups):
            owner = f"{kind} {number}" if len(optimizers) > 1 else kind
            owner = f"{owner}, group {place}" if place else owner
            for key, value in group.items():
                if key not in _NOT_SETTINGS:
                    setting = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
                    values |= dict(_flat(f"{key} ({owner})", setting))
    return values


def of_script(store: TrainingState) -> Values:
    values = of_optimizers(store)
    for number, scheduler in enumerate(store.schedulers):
        values |= dict(_flat(f"step_scheduler[{number}]" if number else "step_scheduler", scheduler.state_dict()))
    for key, value in store.state.items():
        values |= dict(_flat(f"state[{key!r}]", value.state_dict() if hasattr(value, "state_dict") else value))
    model = store.model
    return values | {f"{model.manifest[at].name}.requires_grad": model[at].requires_grad for at in model.parameters}


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, float, str):
        yield name, value
    elif isinstance(value, list | tuple | Mapping) and len(value) > _LONGEST:
        return
    elif isinstance(value, list | tuple) and all(type(each) in (bool, int, float, str) for each in value):
        yield name, tuple(value)
    elif isinstance(value, list | tuple):
        for at, each in enumerate(value):
            yield from _flat(f"{name}[{at}]", each)
    elif isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        # Such as MultiStepLR's milestones.
        yield from _flat(name, list(value))
    elif isinstance(value, Mapping):
        for key, each in value.items():
            if key not in (internals.LAST_RATES, "base_lrs"):
                yield from _flat(f"{name}[{key!r}]", each)


def guessed(saved: dict[str, Any]) -> Values:
    """For a checkpoint that does not hold them: the optimizers' settings that no scheduler can have moved."""
    optimizers = []
    for optimizer in saved["optimizers"]:
        groups = [dict(group) for group in optimizer["state_dict"]["param_groups"]]
        for group in groups:
            for moved in ("lr", "momentum", "betas") if "initial_lr" in group else ():
                group.pop(moved, None)
        optimizers.append((optimizer["class"], groups))
    return _of_groups(optimizers)


def differences(script: Values, began: Values, used: Values) -> list[str]:
    def same(one: Any, other: Any) -> bool:
        return bool(one == other) or repr(one) == repr(other)

    changed = [name for name in script if name in began and name in used and not same(script[name], began[name])]
    return [
        f"{name} is {script[name]!r:.60} in the script, and the run goes on with {used[name]!r:.60}"
        for name in changed
        if not same(script[name], used[name])
        # A scheduler copies the one from the other.
        and not (name.startswith("initial_lr ") and name.removeprefix("initial_") in changed)
    ]


def warn(lines: list[str]) -> None:
    if not lines:
        return
    more = [f"and {len(lines) - _MOST_NAMED} more"] if lines[_MOST_NAMED:] else []
    log.warning(
        "The checkpoint overrides what the script has changed:%s\nTo train with the new settings, use another "
        "--run-dir. It can start from these weights: model.load_state_dict(torch.load(CHECKPOINT)['model']).",
        "".join(f"\n  {printable(line)}" for line in lines[:_MOST_NAMED] + more),
    )
