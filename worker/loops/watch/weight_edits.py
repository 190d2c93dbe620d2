"""Tells when tensors have been edited, at a cost that does not grow with their size."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.tensors import internals, numerics
from paramserver.protocol.tensors.model import ModelTensors

_ELEMENTS = 32
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def thorough(count: int) -> bool:
    """Whether to read whole tensors this time: the 1st, 4th, 16th and so on."""
    return count.bit_count() == 1 and count.bit_length() % 2 == 1


class Excerpt:
    """A few elements from all over each tensor. They show a write through `.data`, which raises no version."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._addresses: list[int] = []
        self._groups: list[tuple[list[int], list[Tensor]]] = []
        self._kept: list[Tensor] = []

    def keep(self) -> None:
        if (addresses := list(map(Tensor.data_ptr, self.tensors))) != self._addresses:
            groups: defaultdict[object, list[int]] = defaultdict(list)
            for at, tensor in enumerate(self.tensors):
                groups[tensor.device, tensor.itemsize].append(at)
            self._groups = [(group, [_elements(self.tensors[at]) for at in group]) for group in groups.values()]
            self._addresses = addresses
        self._kept = [torch.cat(views) for _, views in self._groups]

    def changed(self) -> dict[int, bool]:
        """Since `keep`, by each tensor's place: whether that was by no more than rounding."""
        if list(map(Tensor.data_ptr, self.tensors)) == self._addresses and all(
            torch.equal(torch.cat(views), kept) for (_, views), kept in zip(self._groups, self._kept, strict=True)
        ):
            return {}
        changed = {}
        for (group, views), kept in zip(self._groups, self._kept, strict=True):
            for at, old in zip(group, kept.split(list(map(len, views))), strict=True):
                new, dtype = _elements(self.tensors[at]).to(old.device), self.tensors[at].dtype
                if new.dtype != old.dtype or new.shape != old.shape:
                    changed[at] = False
                elif not torch.equal(new, old):
                    changed[at] = dtype.is_floating_point and _rounded(new.view(dtype), old.view(dtype))
        return changed


def _elements(tensor: Tensor) -> Tensor:
    """A view, as integers so that NaN equals itself. It is empty for a tensor with gaps in its memory."""
    in_order = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if not tensor.numel() or not in_order.is_contiguous() or tensor.is_conj():
        return tensor.new_empty(0, dtype=_INTEGERS[tensor.itemsize])
    flat = in_order.as_strided((tensor.numel(),), (1,)).view(_INTEGERS[tensor.itemsize])
    return flat[:: len(flat) // _ELEMENTS | 1]


def _rounded(new: Tensor, old: Tensor) -> bool:
    gap, size = (new.double() - old.double()).abs().max(), old.double().abs().max()
    return bool(gap <= 4 * torch.finfo(new.dtype).eps * size)


class Edit(NamedTuple):
    tensor: int
    rounding: bool


class WeightWatch:
    """Finds edits to a worker's copy of the weights."""

    def __init__(self, model: ModelTensors) -> None:
        self._model = model
        self._held: list[int] = []
        self._excerpt = Excerpt([])
        self._stamps: list[tuple[int, int]] = []
        self._writes = 0
        self._digests: dict[int, bytes] = {}
        self._used: set[int] = set()
        self._restored: set[int] = set()
        """Written by the script and left as they were, as when it perturbs weights for a second gradient."""

    def written(self, held: list[int], changed: Iterable[int]) -> None:
        """The run itself has just set the `changed` tensors. From here on the `held` ones must stay as they are."""
        self._writes += 1
        if held != self._held:
            self._held, self._excerpt = held, Excerpt([self._model[index] for index in held])
        self._excerpt.keep()
        self._stamps = self._stamp()
        for index in changed if self._digests else ():
            self._digests.pop(index, None)
        for index in held if thorough(self._writes) else self._restored:
            self._digest(index)

    def _stamp(self) -> list[tuple[int, int]]:
        return [(internals.version(tensor), tensor.data_ptr()) for tensor in self._excerpt.tensors]

    def _digest(self, index: int) -> None:
        if index not in self._digests:
            self._digests[index] = numerics.digest(self._model[index])

    def about_to_use(self, index: int) -> None:
        """The next look will see any edit of this tensor, however small."""
        if index not in self._used and index in self._held:
            self._used.add(index)
            self._digest(index)

    def look(self, *, whole: bool) -> Edit | None:
        """`whole` reads all of each tensor, if this is a time to be thorough."""
        if whole := whole and thorough(self._writes):
            self._model.check_unchanged()
        for at, rounding in self._excerpt.changed().items():
            return Edit(self._held[at], rounding)
        stamps = self._stamp()
        if stamps == self._stamps and not (whole or self._used):
            return None
        used, self._used = self._used, set()
        for index, old, new in zip(self._held, self._stamps, stamps, strict=True):
            read = index in self._digests and (old != new or whole or index in used)
            if numerics.digest(self._model[index]) != self._digests[index] if read else old != new:
                return Edit(index, False)
            if old != new and index not in used:
                self._restored.add(index)
        self._stamps = stamps
        self._excerpt.keep()
        return None

    def finish(self) -> Edit | None:
        """At a loop's end. What the run has not written since it was last read whole, such as a frozen tensor."""
        digests, held = self._digests, self._held
        self._digests, self._held, self._excerpt, self._stamps = {}, [], Excerpt([]), []
        edited = (index for index in held if index in digests and numerics.digest(self._model[index]) != digests[index])
        return next((Edit(index, False) for index in edited), None)
