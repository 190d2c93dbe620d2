"""Makes one change to the target out of those that the shares made. Rules are learned and used as for outputs."""

import functools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.shares.compute import Computed, Machine
from paramserver.shares.doubt import Doubt, side_effect
from paramserver.shares.joined_outputs import Mismatch, Undecided
from paramserver.shares.tolerance import Tolerance, close, norm, sketches_agree

Rules = dict[str, list[str]]
"""By the buffer's name."""

_RULES = ("same", "mean", "sum", "max", "min")
_REMEDY = "Return what it needs, and update it outside the target."


def _values(name: str, old: Tensor, shares: Sequence[Computed]) -> list[Tensor]:
    places = [share.answer.buffers.get(name) for share in shares]
    return [old if at is None else share.tensors[at].to(old.device) for at, share in zip(places, shares, strict=True)]


def _near(found: Tensor, expected: Tensor, old: Tensor, tolerance: float) -> bool:
    """Measured against the change, which can be far smaller than the buffer."""
    if not expected.is_floating_point() or old.shape != expected.shape:
        return close(found, expected, tolerance)
    change = min(norm(expected - old), norm(expected))
    return close(found, expected, 16 * torch.finfo(expected.dtype).eps, tolerance * change)


def _merged(rule: str, old: Tensor, values: Sequence[Tensor], sizes: Sequence[int], tolerance: float) -> Tensor | None:
    first = values[0]
    if any(value.shape != first.shape or value.dtype != first.dtype for value in values):
        return None
    if rule == "same":
        return first if all(_near(value, first, old, tolerance) for value in values[1:]) else None
    if rule in ("max", "min"):
        return (
            None if first.is_complex() else functools.reduce(torch.maximum if rule == "max" else torch.minimum, values)
        )
    if rule == "mean" and first.is_floating_point():
        return sum(((value - first) * (size / sum(sizes)) for value, size in zip(values, sizes, strict=True)), first)
    if rule == "sum" and first.dtype != torch.bool and old.shape == first.shape:
        return sum((value - old for value in values[1:]), first)
    return None


def _changed(shares: Sequence[Computed]) -> list[str]:
    return list(dict.fromkeys(name for share in shares for name in share.answer.buffers))


def statistics(machine: Machine) -> Rules:
    """BatchNorm's, which the check holds fixed. The mean is the whole batch's, and the variance that within shares."""
    name = machine.state.name_of
    norms = [module for module in machine.state.modules if isinstance(module, internals.BatchNorm)]
    known = {"running_mean": "mean", "running_var": "mean", "num_batches_tracked": "same"}
    return {name(getattr(module, internals.BUFFERS), key): [rule] for module in norms for key, rule in known.items()}


def learn(buffers: Mapping[str, Tensor], whole: Computed, shares: Sequence[Computed], tolerance: Tolerance) -> Rules:
    rules, sizes = {}, [share.size for share in shares]
    for name in _changed([whole, *shares]):
        old = buffers[name].detach()
        [expected], values = _values(name, old, [whole]), _values(name, old, shares)
        rules[name] = [
            rule
            for rule in _RULES
            if (merged := _merged(rule, old, values, sizes, tolerance.values)) is not None
            and _near(merged, expected, old, tolerance.values)
        ]
        if not rules[name]:
            raise Mismatch(f"it changes the buffer {name} in a way that needs the whole batch", _REMEDY)
    return rules


def merge(
    buffers: Mapping[str, Tensor], shares: Sequence[Computed], rules: Rules, tolerance: Tolerance
) -> dict[str, Tensor]:
    new, sizes = {}, [share.size for share in shares]
    for name in _changed(shares):
        old = buffers[name].detach()
        values = _values(name, old, shares)
        first, *others = [_merged(rule, old, values, sizes, tolerance.values) for rule in rules.get(name, ())] or [None]
        if first is None or not all(each is not None and _near(each, first, old, tolerance.values) for each in others):
            raise Undecided(f"the check cannot tell how the shares' changes to the buffer {name} add up", _REMEDY)
        new[name] = first
    return new


def refuse_unequal_changes(shares: Sequence[Computed], harmless: Collection[str] | None, tolerance: float) -> None:
    """Of anything but buffers. One that is not known to be `harmless` has to be checked first."""
    for name in dict.fromkeys(name for share in shares for name in share.answer.changes):
        first, *others = digests = [share.answer.changes.get(name) for share in shares]
        if first is None or None in digests:
            raise _unequal_change(name)
        for other in filter(None, others):
            pairs = zip(other.sketches, first.sketches, strict=False)
            if other.text != first.text or not all(sketches_agree(*pair, tolerance) for pair in pairs):
                raise _unequal_change(name)
        if harmless is not None and name not in harmless:
            raise Undecided(*side_effect(name).args)


def _unequal_change(name: str) -> Doubt:
    """A cached mask differs between shares if sequences were cut in place of the batch."""
    doubt = side_effect(name)
    return Doubt(doubt.cause, f"{doubt.remedy} If it should be the same for any samples, check `dim`.")


def commit(machine: Machine, own: Computed, merged: Mapping[str, Tensor]) -> None:
    """Leave the target as the server's share left it, but with the merged buffers."""
    if not merged and not own.answer.changes:
        return
    before = machine.buffers()
    own.after.restore()
    for name, value in merged.items():
        holder, key = machine.state.buffers[name]
        if holder[key] is not before[name] or holder[key].shape != value.shape:
            holder[key] = value.clone()
        else:
            with torch.inference_mode(holder[key].is_inference()):
                holder[key].data.copy_(value)
    machine.wrote_buffers()
