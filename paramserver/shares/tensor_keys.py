"""Gives a target's tensors to the engine: each byte once, under a key that lasts. Views travel as their base."""

import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from paramserver.protocol.tensors import internals
from paramserver.shares.rebuild import HeldTensor, View
from paramserver.shares.watch import extent

_numbers = itertools.count()


@dataclass(eq=False)
class Key:
    number: int
    identity: Hashable
    tensor: Tensor
    """Keeping it keeps its identity from being used again."""
    layout: Hashable
    targets: set[int] = field(default_factory=set)


_keys: weakref.WeakValueDictionary[Hashable, Key] = weakref.WeakValueDictionary()


def _layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.stride()


def _overlapping(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """The indices of each set of tensors that share memory."""
    by_storage: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        by_storage.setdefault(internals.storage_of(tensor) if tensor.numel() else -index - 1, []).append(index)
    for indices in by_storage.values():
        group: list[int] = []
        reached = 0
        for (start, end), index in sorted((extent(tensors[index]), index) for index in indices):
            if group and start >= reached:
                yield group
                group = []
            group.append(index)
            reached = max(reached, end)
        yield group


def _fills_its_memory(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return not tensor.numel()
        expected *= size
    return True


def _base(views: Sequence[Tensor]) -> Tensor:
    storage, widest = views[0].untyped_storage(), max(view.element_size() for view in views)
    dtype = views[0].dtype if len({view.dtype for view in views}) == 1 else torch.uint8
    start = (min(extent(view)[0] for view in views) - storage.data_ptr()) // widest * widest
    end = max(extent(view)[1] for view in views) - storage.data_ptr()
    empty = torch.empty(0, dtype=dtype, device=views[0].device)
    return empty.set_(storage, start // dtype.itemsize, ((end - start) // dtype.itemsize,), (1,))


class TensorKeys:
    def __init__(self, tensors: Sequence[Tensor], target: int, replaced: "TensorKeys | None") -> None:
        """A tensor that is new takes the key of one in `replaced` that has gone, so that the pickle stays the same.

        The caller gives `replaced` only when no worker holds activations that were made from it.
        """
        wanted: dict[Hashable, Tensor] = {}
        places: dict[int, tuple[Hashable, View | None]] = {}
        identity: Hashable
        for group in _overlapping(tensors):
            first = tensors[group[0]]
            if len(group) == 1 and _fills_its_memory(first):
                places[group[0]] = (id(first), _layout(first)), None
                wanted[places[group[0]][0]] = first
                continue
            base = _base([tensors[index] for index in group])
            wanted[identity := ("base", base.device, base.data_ptr(), _layout(base))] = base
            for index in group:
                each = tensors[index]
                offset = each.data_ptr() - base.data_ptr()
                places[index] = identity, View(each.dtype, offset, tuple(each.shape), each.stride())
        sent = list(wanted)
        wanted |= {(id(each), _layout(each)): each for each in tensors if each.requires_grad}
        gone = (
            [key for key in replaced.all if key.identity not in wanted and key.targets == {target}] if replaced else []
        )
        keys = {identity: _key(identity, tensor, target, gone) for identity, tensor in wanted.items()}
        self.all: list[Key] = list(keys.values())
        self.sent = {keys[identity].number: wanted[identity] for identity in sent}
        self.held: list[HeldTensor] = []
        self.differentiable: dict[int, Tensor] = {}
        for index, tensor in enumerate(tensors):
            gradient_key = keys[id(tensor), _layout(tensor)].number if tensor.requires_grad else None
            identity, view = places[index]
            self.held.append(HeldTensor(keys[identity].number, view, isinstance(tensor, nn.Parameter), gradient_key))
            if gradient_key is not None:
                self.differentiable[gradient_key] = tensor


def _key(identity: Hashable, tensor: Tensor, target: int, gone: list[Key]) -> Key:
    if (key := _keys.get(identity)) is None:
        if former := next((each for each in gone if each.layout == _layout(tensor)), None):
            gone.remove(former)
            _keys.pop(former.identity, None)
        key = _keys[identity] = Key(former.number if former else next(_numbers), identity, tensor, _layout(tensor))
    key.targets.add(target)
    return key
