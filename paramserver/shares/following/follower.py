"""Runs a target on one share so that it computes its part of what one process would, or raises a Doubt.

This file deals with what Python adds: sizes, loops over samples, values that are read, and tensors from elsewhere.
`computing.py` deals with the operations themselves.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.shares import graphs, tolerance
from paramserver.shares.doubt import Doubt, New
from paramserver.shares.following import analysis, indexing, layers, losses, packing, reductions, sites, survey
from paramserver.shares.following.computing import Computing, ShareContext
from paramserver.shares.following.draws import generator_of
from paramserver.shares.following.exchange import Exchange
from paramserver.shares.following.operations import Crosses
from paramserver.shares.following.pending import Pending
from paramserver.shares.following.sites import Knowledge, Site
from paramserver.shares.following.tags import UNTAGGED, Layout, Own, Rows
from paramserver.shares.following.torch_calls import READS, TorchCall, tensors_in

Path = dict[int, list[Any]]
"""By site: a hash of what was done there, a sum of the floats that went in, and whether the batch did."""

_ROUTED = READS | packing.NAMES | survey.TRUTHS.keys() | {"batch_norm", "instance_norm", "grad"}
"""The functions that `_route` may not simply compute."""
_SHAPING = frozenset({"view", "reshape", "expand", "broadcast_to", "unflatten", "as_strided", "reshape_as"})
"""With the batch among their operands, their numbers are the share's own sizes."""
_CUTTING = frozenset({"repeat", "tile", "narrow", "split", "split_with_sizes", "chunk", *indexing.BY_INDEX})
"""So are theirs, if they are in proportion."""
_GATHERING = frozenset({"stack", "cat", "concat", "concatenate", "vstack", "pad_sequence"})
_ALIKE_FOR_EACH = _GATHERING | {
    *("zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full", "new"),
    *("expand", "broadcast_to", "repeat", "tile", "repeat_interleave"),
}
"""They make the same rows wherever the share is in the batch."""


class Follower(Computing):
    def __init__(
        self,
        share: ShareContext,
        exchange: Exchange,
        knowledge: Knowledge,
        inputs: Sequence[tuple[Tensor, Any]],
        reads: survey.ValuesRead | None,
    ) -> None:
        """`reads` are for the check, which goes the way that the whole batch went."""
        super().__init__(share, exchange)
        self.path: Path = {}
        self.claims: list[tuple[int, Pending, bool]] = []
        """Each branch that was guessed, and the way that was taken."""
        self.left_torch: str | None = None
        """Where values of the samples went to Python, which cannot be followed."""
        self.rows_from_python = False
        """It made a tensor with rows for each sample out of a list or an array."""
        self._sites, self._guesses = knowledge.sites, knowledge.guesses
        self._reads = {site: iter(values) for site, values in (reads or {}).items()}
        self._by_memory: dict[Any, tuple[Any, Any]] = {}
        self._seen: set[int] | None = None
        self._borrowed: dict[int, object] = {}
        """The storages of tensors that all shares have, and whose rows a view has given to the samples."""
        self._packings = 0
        for tensor, tag in inputs:
            self.tags.set(tensor, tag)

    def trace(self, call: TorchCall, site: int) -> Any:
        known, held, weights = self.tags.table, self.held, 0
        tags: list[Any] = []
        for tensor in call.tensors:
            if (key := id(tensor)) in held:
                tag, weights = None, 31 * weights % 1_000_003 + held[key] + 1
            elif (entry := known.get(key)) is not None and entry[0]() is tensor:
                tag = entry[1]
            else:
                tag = self._stranger(tensor, sites.operand_of(site, len(tags)))
            tags.append(tag)
        if self.runs_in_backward:
            self._note_functions(call.tensors, tags)
        about, followed, mark = self._sites.get(site), any(tags), None
        if followed and (call.function.writes or call.kwargs):
            self._refuse_a_write_by_place(call, about)
        if about is not None:
            result, mark = self._sized(call, tags, site, about)
        elif call.function.name in _ROUTED or call.from_data or "reduction" in call.kwargs or generator_of(call):
            result, mark = self._route(call, tags, site)
        else:
            result, mark = self.compute(call, tags, site)
        if self.runs_in_backward and internals.in_autograd_function():
            self._remember([*call.tensors, *tensors_in(result)])
        if mark is not None and Own not in map(type, tags):
            self._note(site, hash((mark[0], weights)), mark[1], followed)
        return result

    def _refuse_a_write_by_place(self, call: TorchCall, about: Site | None) -> None:
        """As in `x[0] = 1`, or `table[: len(x)].add_(x)`. The check misses one that changes nothing at first."""
        if (written := call.written) is None or (tag := self._known(written)) is None:
            return
        if self._borrowed and (analysis.place_in_memory(written) or [0])[0] in self._borrowed:
            raise self.crossing()
        if about and about.looped:
            return
        if type(tag) is Layout and call.name == "__setitem__":
            entry = indexing.entry_for(tag.dim, written, call.args[1])
            if type(entry) is int or getattr(entry, "ndim", None) == 0:
                raise self.crossing()
        elif type(tag) is Own and len(tag.samples) < 2 and not self._is_ours_alone(written):
            raise self.crossing()

    def _note(self, site: int, number: int, amount: float, followed: bool) -> None:
        if self.in_backward:
            if self._seen is not None and site not in self._seen:
                raise New(f"its backward takes a new path, at {sites.line_of(site)}")
        elif entry := self.path.get(site):
            entry[0], entry[1] = hash((entry[0], number)), entry[1] + amount
        else:
            self.path[site] = [number, amount, followed]

    def _route(self, call: TorchCall, tags: list[Any], site: int) -> tuple[Any, tuple[int, float] | None]:
        name = call.name
        if name in READS:
            return self._read(call, tags[0], site), (0, 0.0)
        if call.from_data or generator_of(call):
            result = (self._with_reductions(call) if call.from_data else call).run()
            self.tag_all(result, None)
            return result, (0, tolerance.figure(result) if call.from_data else 0.0)
        if Layout in map(type, tags):
            if call.kwargs and losses.is_reduced(call):
                return losses.rewritten(call, self.apply), (0, 0.0)
            if name in ("batch_norm", "instance_norm") and (given := layers.normalization(call))["training"]:
                return self.normalize(call, tags, given), (0, given["momentum"] + given["eps"])
            if name in packing.NAMES and packing.is_caller():
                return self._pack(call, tags), (hash(tuple(call.numbers)), 0.0)
            if name in survey.TRUTHS:
                return self._truth(call, site), (0, 0.0)
        if name == "grad" and any(tags):
            return self._derivative(call), (0, 0.0)
        return self.compute(call, tags, site)

    def _pack(self, call: TorchCall, tags: list[Any]) -> Any:
        self._packings += 1
        try:
            result, layouts = packing.run(call, tags, self._packings)
        except Crosses:
            raise self.crossing() from None
        for tensor, layout in zip(tensors_in(result), layouts, strict=True):
            self.tags.set(tensor, layout)
        return result

    # Sizes

    def _sized(self, call: TorchCall, tags: list[Any], site: int, about: Site) -> tuple[Any, tuple[int, float] | None]:
        """At a site that depends on the size of the share."""
        of_samples = any(type(tag) is Layout for tag in tags)
        if about.looped:
            return self._in_a_loop(call, tags, site), None
        if about.pairs:
            raise self.crossing()
        if about.grows is not None and not of_samples:
            return self._make(call, tags, site, about)
        if of_samples and _has_own_sizes(call, tags, about):
            return self.compute(call, tags, site, sizes=True)
        if about.irregular and of_samples and isinstance(analysis.run(*self.resolved(call, tags))[0].stop, Crosses):
            raise self.crossing()
        if any(type(tag) is Own for tag in tags) and not about.powers:
            return self._route(call, tags, site)
        return self._route(self._for_the_batch(call, about), tags, site)

    def _for_the_batch(self, call: TorchCall, about: Site, *, sizes: bool = True) -> TorchCall:
        """With the numbers that one process would have had. Without `sizes`, those in plain proportion stay."""
        if about.irregular or (about.powers and len(about.powers) != len(call.numbers)):
            raise Doubt(
                f"{self.where()} is given a number that Python made from the samples, in no proportion to their count",
                "Compute it with torch, as in mask.sum() - 1 or lengths.max(), or use it outside the target.",
            )
        if not about.powers:
            return call
        size, total = self.share.size, self.share.total
        units = [x / size**power for x, power in zip(call.numbers, about.powers, strict=True) if power]
        if about.units and not self.share.purpose and not all(map(math.isclose, units, about.units)):
            raise New(f"{self.where()} is given a number that depends on more than the size of the batch")
        numbers = [
            _scaled(x, total / size, power) if power and (sizes or power != 1) else x
            for x, power in zip(call.numbers, about.powers, strict=True)
        ]
        return call.with_numbers(numbers)

    def _make(self, call: TorchCall, tags: list[Any], site: int, about: Site) -> tuple[Any, tuple[int, float]]:
        """A tensor with rows for each sample, from operands that have none."""
        name, share, dim = call.name, self.share, about.grows or 0
        owners = [tag.samples for tag in tags if type(tag) is Own]
        if owners and packing.is_caller():
            # A recurrent layer's first state, which is the same for every sequence.
            self.tag_all(result := call.run(), None)
            return result, (0, 0.0)
        if owners and not (name in _GATHERING and self._in_order(owners, tags)):
            raise self.crossing()
        call, _ = self.resolved(call, tags)
        numbering = name == "arange" and (len(call.numbers) == 1 or call.numbers[::2] in ([0], [0, 1]))
        if call.from_data:
            self._refuse_a_round_trip()
            self.rows_from_python = True
            result = self._with_reductions(call).run()
        elif numbering or name in _ALIKE_FOR_EACH:
            result = (self._for_the_batch(call, about, sizes=False) if name.endswith("full") else call).run()
        elif about.powers and not about.ragged:
            # Such as a draw, which is then the very one that one process makes.
            whole = self.run_for_all(self._for_the_batch(call, about))
            if not isinstance(whole, Tensor | np.ndarray):
                raise self.crossing()
            each = whole.shape[dim] // share.total
            rows = whole[(*[slice(None)] * dim, slice(share.place * each, (share.place + share.size) * each))]
            if isinstance(rows, Tensor) and _is_a_view(rows, call.tensors):
                self._borrowed[internals.storage_of(result := rows)] = internals.weak_storage(rows)
            else:
                result = rows.clone() if isinstance(rows, Tensor) else rows.copy()
        else:
            raise self.crossing()
        if not isinstance(result, Tensor):
            return result, (0, 0.0)
        ragged = about.ragged or bool(owners and name != "stack" and len({t.shape for t in call.tensors}) > 1)
        layout = self._layout(result, dim, ragged and name != "pad_sequence")
        self.tags.set(result, layout._replace(positions=layout.pointer) if numbering else layout)
        return result, (hash((*result.shape[:dim], *result.shape[dim + 1 :], layout.inner)), 0.0)

    def _in_order(self, owners: Sequence[frozenset[int]], tags: Sequence[Any]) -> bool:
        samples = [sample for each in owners for sample in each]
        return len(owners) == len(tags) and samples == sorted(samples) and max(map(len, owners)) < 2

    def _layout(self, tensor: Tensor, dim: int, ragged: bool) -> Layout:
        if ragged:
            return Layout(dim, rows=Rows.RAGGED)
        each, rest = divmod(tensor.shape[dim] if dim < tensor.ndim else 0, self.share.size)
        if rest or not each:
            raise New(f"{self.where()} has a tensor whose size follows the batch's in no proportion")
        return Layout(dim, 1, each)

    def _in_a_loop(self, call: TorchCall, tags: list[Any], site: int) -> Any:
        """In a Python loop over the samples. What is made from Python's values there belongs to one of them."""
        if any(tag for tag in tags if type(tag) is not Pending):
            return self._route(call, tags, site)[0]
        if call.written is not None:
            raise Doubt(f"{self.where()} changes a tensor once for each sample", "Do it for all of them at once.")
        call, tags = self.resolved(call, tags)
        if call.name in READS:
            return call.run()
        if generator_of(call):
            return self.draw_unevenly(call, tags, site)[0]
        finding, result = (None, call.run()) if call.from_data else analysis.run(call, tags)
        if drawn := finding and finding.stop:
            result = self.draw_unevenly(call, tags, site)[0]
        fresh = not any(result is each for each in call.tensors)
        self.tag_all(result, Own() if fresh and (drawn or call.numbers or call.from_data) else None)
        return result

    # Values that go to Python, and tensors that come from it

    def _truth(self, call: TorchCall, site: int) -> Any:
        """Of a function that gives Python a bool, which is true if it is so for all shares, or for any."""
        combine = survey.TRUTHS[call.name]
        truth = self.reduced(reductions.over_shares(torch.tensor(call.run(), device="cpu"), combine))
        return self._read(TorchCall(Tensor.__bool__, [truth], {}), self.tags.get(truth), site)

    def _read(self, call: TorchCall, tag: Any, site: int) -> Any:
        [tensor], number = call.tensors[:1], survey.is_number_read(call)
        tag = self.settled(tensor, tag)
        if type(tag) is Layout or type(tag) is Own:
            self.as_plain = False
            if not number:
                self.left_torch = self.left_torch or self.where()
            return call.run()
        if self._reads and number and (given := next(self._reads.get(site, iter(())), None)) is not None:
            return given
        if not tag:
            return call.run()
        if (guess := self._guesses.get(site)) is not None and number and not self.in_backward:
            self.claims.append((site, tag, guess))
            return guess
        return call.with_tensors(self.exchange([tag], differentiable=False)).run()

    def _with_reductions(self, call: TorchCall) -> TorchCall:
        """For data that has tensors among its numbers, as in `torch.tensor([x.sum()])`."""
        if not (tensors := list(tensors_in(call.args))):
            return call
        call.tensors, tags = tensors, [self._known(each) for each in tensors]
        return self.resolved(call, [self.settled(*each) for each in zip(tensors, tags, strict=True)])[0]

    def _refuse_a_round_trip(self) -> None:
        if self.left_torch:
            raise Doubt(
                f"{self.left_torch} takes the samples out of torch, and {self.where()} brings a result back",
                "Compute that with torch, or outside the target.",
            )

    def tag_of_output(self, tensor: Tensor, grows: int | None) -> Any:
        tag = None if id(tensor) in self.held else self.tags.get(tensor)
        if tag is UNTAGGED and (tag := self._alias(tensor)) is UNTAGGED:
            tag = None if grows is None else self._from_elsewhere(tensor, grows, ragged=True)
        self._note_functions([tensor], [tag])
        return self.settled(tensor, tag)

    def _stranger(self, tensor: Tensor, site: int) -> Any:
        """A tensor that no torch function was seen to make, such as one from NumPy, a cache or TorchScript."""
        if (tag := self._alias(tensor)) is UNTAGGED:
            about, tag = self._sites.get(site), None
            self.met_a_graph |= tensor.grad_fn is not None
            if about and about.pairs:
                raise self.crossing()
            if about and about.looped:
                tag = Own()
            elif about and about.grows is not None:
                tag = self._from_elsewhere(tensor, about.grows, ragged=about.ragged)
                self._note(site, 0, 0.0, True)
            else:
                self._note(site, hash(tuple(tensor.shape)), tolerance.figure(tensor), False)
        self.tags.set(tensor, tag)
        return tag

    def _from_elsewhere(self, tensor: Tensor, dim: int, *, ragged: bool) -> Layout:
        self._refuse_a_round_trip()
        self.rows_from_python = True
        return self._layout(tensor, dim, ragged)

    # Autograd Functions, whose backward is Python too

    def _remember(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if (place := analysis.place_in_memory(tensor)) and (tag := self.tags.get(tensor)) is not UNTAGGED:
                self._by_memory[place] = internals.weak_storage(tensor), tag

    def _alias(self, tensor: Tensor) -> Any:
        """Autograd makes other objects for what a Function saves, and for an input that it returns."""
        place = analysis.place_in_memory(tensor)
        if place in self._by_memory:
            return self._by_memory[place][1]
        if not graphs.is_python(tensor.grad_fn):
            return UNTAGGED
        self.runs_in_backward = True
        for reference, tag in list(self.tags.table.values()):
            if (each := reference()) is not None and place and analysis.place_in_memory(each) == place:
                if type(tag) is Pending:
                    raise self.pending_in_function()
                return tag
        return None if id(internals.base(tensor)) in self.held else UNTAGGED

    def _note_functions(self, tensors: Sequence[Tensor], tags: Sequence[Any]) -> None:
        for tensor, tag in zip(tensors, tags, strict=True):
            node: Any = tensor.grad_fn
            if graphs.is_python(node):
                node.metadata.setdefault("paramserver", {}).setdefault(tensor.output_nr, tag)

    def expect(self, seen: set[int]) -> None:
        self._seen = seen

    def entering(self, node: Any, gradients: Sequence[Tensor | None]) -> None:
        tags: Mapping[int, Any] = node.metadata.get("paramserver", {})
        for place, gradient in enumerate(gradients):
            if gradient is not None and place in tags:
                # Of a value that all shares use, each has a part of the gradient.
                self.tags.set(gradient, tags[place] or self.pending(reductions.summed(gradient.clone())))

    def leaving(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return [gradient if gradient is None else self._own_part(gradient) for gradient in gradients]

    def _own_part(self, gradient: Tensor) -> Tensor:
        tag = self.tags.get(gradient)
        if tag is UNTAGGED or type(tag) in (Layout, Own) or (tag and tag.step.linear):
            return gradient
        whole = self.exchange([tag], differentiable=False)[0] if tag else gradient
        return torch.zeros_like(whole) if self.share.place else whole

    def _derivative(self, call: TorchCall) -> Any:
        """`autograd.grad` inside the target, which gives each sample's own derivative."""
        outputs, inputs = (list(tensors_in(call.argument(*each))) for each in enumerate(("outputs", "inputs")))
        of_outputs, of_inputs = ([self.tags.get(each) for each in tensors] for tensors in (outputs, inputs))
        if (
            self.runs_in_backward
            or self.exchanges_gradients
            or not all(type(tag) is Layout for tag in of_inputs)
            or not all(type(tag) is Layout or (type(tag) is Pending and tag.step.linear) for tag in of_outputs)
            or call.kwargs.get("is_grads_batched")
        ):
            raise self.crossing()
        result = call.run()
        for gradient, tag in zip(result, of_inputs, strict=True):
            self.tag_all(gradient, tag)
        return result


def _has_own_sizes(call: TorchCall, tags: Sequence[Any], about: Site) -> bool:
    if call.name == "__setitem__" and (
        not tags[0] or (isinstance(call.args[2], int | float) and any(about.powers[-1:]))
    ):
        return False
    return call.name in _SHAPING or (call.name in _CUTTING and not about.irregular)


def _is_a_view(tensor: Tensor, operands: Sequence[Tensor]) -> bool:
    own, *others = ((analysis.place_in_memory(each) or [None])[0] for each in (tensor, *operands))
    return own is not None and own in others


def _scaled(number: float, ratio: float, power: float) -> float:
    scaled: float = number * ratio**power
    return round(scaled) if isinstance(number, int) else scaled
