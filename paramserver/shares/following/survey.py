"""Finds what a target makes of the size of its batch, by comparing a run on the whole batch with one on a few samples.

`len(x)` is the share's own, and Python can do anything with it. What matters is where such a number comes back to
torch: as the size of a new tensor, or in arithmetic. The second run is given the numbers that the first one read from
tensors, so that it takes the same branches, and differs in nothing but its size.
"""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paramserver.shares import trees
from paramserver.shares.following import packing, sites
from paramserver.shares.following.sites import SUM, Keys, Site
from paramserver.shares.following.tags import UNTAGGED, Tags
from paramserver.shares.following.torch_calls import READS, TorchCall, tensors_in
from paramserver.shares.following.tracer import Tracer

Shape = tuple[int, ...]
ValuesRead = Mapping[int, Sequence[Any]]
"""By site, each number that was read there from a tensor."""

TRUTHS = {"equal": torch.all, "allclose": torch.all, "__contains__": torch.any}
_POWERS = (0, 1, -1, 0.5, -0.5, 2, -2)


class _Occurrence(NamedTuple):
    numbers: Sequence[float]
    operands: Sequence[Shape]
    result: Shape


def is_number_read(call: TorchCall) -> bool:
    return call.name in READS and call.name not in ("tolist", "numpy", "__array__", "__dlpack__", "__format__")


class Survey(Tracer):
    def __init__(self, samples: int, inputs: Iterable[Tensor], given: ValuesRead) -> None:
        super().__init__()
        self.samples = samples
        self.occurrences: dict[int, list[_Occurrence]] = {}
        self.made_elsewhere: set[int] = set()
        """Those of the sites that stand for a tensor which no torch function was seen to make."""
        self.reads: dict[int, list[Any]] = {}
        self.dtypes: set[torch.dtype] = set()
        """Of every result, since the coarsest decides how closely two computations can agree."""
        self.outputs: dict[Keys, Shape | float] = {}
        self._given, self._made = given, Tags()
        for tensor in inputs:
            self._made.set(tensor, None)

    def trace(self, call: TorchCall, site: int) -> Any:
        for place, tensor in enumerate(call.tensors):
            if id(tensor) not in self.held and self._made.get(tensor) is UNTAGGED:
                self._made.set(tensor, None)
                self.made_elsewhere.add(origin := sites.operand_of(site, place))
                self._note(origin, _Occurrence((), (), tensor.shape))
                self.runs_in_backward |= isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)
        result = call.run()
        if (is_number_read(call) and not packing.is_caller()) or call.name in TRUTHS:
            reads, given = self.reads.setdefault(site, []), self._given.get(site, ())
            reads.append(result := given[len(reads)] if len(reads) < len(given) else result)
        results = list(tensors_in(result))
        for tensor in results:
            self._made.set(tensor, None)
            if call.tensors:
                self.dtypes.add(tensor.dtype)
        arrays = [each.shape for each in (*call.args, *call.kwargs.values()) if isinstance(each, np.ndarray)]
        operands = [each.shape for each in call.tensors] + ([] if call.from_data else arrays)
        shape = results[0].shape if results else result.shape if isinstance(result, np.ndarray) else ()
        self._note(site, _Occurrence(call.numbers, operands, shape))
        return result

    def _note(self, site: int, occurrence: _Occurrence) -> None:
        self.occurrences.setdefault(site, []).append(occurrence)

    def returned(self, value: Any, keys: Keys = ()) -> None:
        if isinstance(value, Tensor | np.ndarray):
            self.outputs[keys] = tuple(value.shape)
        elif type(value) in (int, float):
            self.outputs[keys] = value
        elif (parts := trees.children(value, fields=True)) is not None:
            if isinstance(value, list | tuple):
                self.outputs[keys] = (len(value),)
            for key, part in parts.items():
                self.returned(part, (*keys, key))


def compare(whole: Survey, few: Survey) -> dict[int, Site]:
    """For each site that both runs reached."""
    ratio = whole.samples / few.samples
    both = {site: (each, few.occurrences[site]) for site, each in whole.occurrences.items() if site in few.occurrences}
    # Other loops depend on the data, such as one over the experts that were chosen.
    loops = any(math.isclose(len(many), ratio * len(some)) for many, some in both.values())
    return {
        site: Site(looped=loops) if len(many) != len(some) and loops else _site(many, some, ratio, whole.samples)
        for site, (many, some) in both.items()
    }


def _site(many: Sequence[_Occurrence], some: Sequence[_Occurrence], ratio: float, samples: int) -> Site:
    pairs = list(zip(many, some, strict=False))
    found = {_power_of_each(a.numbers, b.numbers, ratio) for a, b in pairs}
    # Where the runs went round a loop unequally often, their numbers do not line up.
    irregular = (None in found or len(found) > 1) and len(many) == len(some)
    powers = () if len(found) > 1 else (found.pop() or ())
    units = tuple(x / samples**power for x, power in zip(many[0].numbers, powers, strict=False) if power)
    made = {_growth(a.result, b.result, ratio) for a, b in pairs if all(map(operator.eq, a.operands, b.operands))}
    grows, ragged, several = next(iter(made - {(None, False, False)}), (None, False, False))
    several |= any(_growth(a.result, b.result, ratio)[2] for a, b in pairs) or len({each[0] for each in made}) > 1
    return Site(powers, units or None, irregular, grows, ragged or len(made) > 1, several and len(many) == len(some))


def _power_of_each(large: Sequence[float], small: Sequence[float], ratio: float) -> tuple[float, ...] | None:
    """Empty if the numbers are the same, and None if one fits no power."""
    if large == small:
        return ()
    if len(large) != len(small):
        return None
    powers = [
        next((p for p in _POWERS if a != a or math.isclose(a, b * ratio**p, rel_tol=1e-9)), None)
        for a, b in zip(large, small, strict=True)
    ]
    known = tuple(power for power in powers if power is not None)
    return None if None in powers else known if any(known) else ()


def _growth(large: Shape, small: Shape, ratio: float) -> tuple[int | None, bool, bool]:
    """The dimension that grows, whether it does so out of proportion, and whether several grow in proportion."""
    if len(large) != len(small):
        return None, False, False
    grown = [dim for dim, sizes in enumerate(zip(large, small, strict=True)) if sizes[0] != sizes[1]]
    regular = [dim for dim in grown if math.isclose(large[dim], ratio * small[dim])]
    return next(iter(regular + grown), None), bool(grown and not regular), len(regular) > 1


def outputs(whole: Survey, few: Survey) -> dict[Keys, int | None]:
    found: dict[Keys, int | None] = {}
    ratio = whole.samples / few.samples
    for keys, large in whole.outputs.items():
        small = few.outputs.get(keys)
        if any(found.get(keys[:end]) is not None for end in range(len(keys))):
            continue
        if isinstance(large, tuple) and isinstance(small, tuple):
            found[keys] = _growth(large, small, ratio)[0]
        elif isinstance(large, int | float) and isinstance(small, int | float):
            found[keys] = SUM if large and math.isclose(large, ratio * small) else None
    return found
