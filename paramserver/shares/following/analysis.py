"""What a call of a torch function does to the batch, read from the operations that it is made of.

Seeing each operation is slow, so a finding is kept for the call's shapes, numbers and tags, which decide it.
"""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.shares.following import experiment, indexing, layers, rules
from paramserver.shares.following.operations import SUMMED, Crosses, Operation, Reduces, Stop, WouldDraw
from paramserver.shares.following.tags import Layout, Own, Tag
from paramserver.shares.following.torch_calls import TorchCall, tensors_in

_KEPT = 20_000
_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_EXPANDING = frozenset({"expand_as", "broadcast_tensors"})
_TAKE_POSITIONS = rules.VIEWS | indexing.RULES.keys() | {"empty_like", "zeros_like", "ones_like", "new_zeros"}


class Finding(NamedTuple):
    tags: Sequence[Any] = ()
    """Of the result's tensors."""
    stop: Stop | None = None
    """If it was not run."""
    reads: bool = False
    """What it does depends on its operands' values."""
    shapes: int = 0
    """A hash of the results' layouts, and of their shapes for one sample."""
    numbers: int = 0
    """A hash of those, and of its whole numbers."""
    amount: float = 0.0
    """Stands for its other numbers, which machines may round differently."""
    summed: bool = False


_findings: dict[Any, Finding] = {}


def run(call: TorchCall, tags: Sequence[Tag], *, seeded: bool = False) -> tuple[Finding, Any]:
    """With the result, unless the finding says stop. It stops at a draw, unless that has been `seeded` for."""
    key = (*call.key, *tags, seeded)
    if (finding := _findings.get(key)) is None:
        # Checkpointing counts the tensors that autograd saves, so it must not see a call that is broken off.
        unseen = internals.under_saved_tensor_hooks()
        finding, result, lasts = _rehearse(call, tags, seeded) if unseen else _analyse(call, tags, seeded)
        if len(_findings) > _KEPT:
            _findings.clear()
        if lasts:
            _findings[key] = finding
        if not unseen:
            return finding, result
    return finding, None if finding.stop else call.run()


def own_saved_tensors() -> contextlib.AbstractContextManager[Any]:
    if not internals.under_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _rehearse(call: TorchCall, tags: Sequence[Tag], seeded: bool) -> tuple[Finding, Any, bool]:
    devices = {each.device for each in call.tensors if not each.is_cpu} if seeded else set()
    kind = next((device.type for device in devices), "cuda")
    with own_saved_tensors(), torch.random.fork_rng(devices, enabled=seeded, device_type=kind):
        written = call.written
        return _analyse(call.with_tensors([t.clone() if t is written else t for t in call.tensors]), tags, seeded)


def _analyse(call: TorchCall, tags: Sequence[Tag], seeded: bool) -> tuple[Finding, Any, bool]:
    analysis = _Analysis(call, tags, seeded)
    try:
        if call.name in indexing.BY_INDEX and isinstance(tags[0], Layout):
            indexing.refuse_a_limit(tags[0], call.args[0], call.args[1])
        if (rule := layers.RULES.get(call.name)) and any(tags) and not any(isinstance(each, Own) for each in tags):
            given: Any = tags
            if any(each and each.positions and each.positions.outer for each in given):
                raise Crosses
            analysis.assign(rule(call, given, seeded), result := call.run())
        else:
            with analysis:
                result = call.run()
    except Stop as stop:
        return Finding(stop=stop.with_traceback(None)), None, not analysis.read_a_number
    results = list(tensors_in(result))
    found = [analysis.tag(each) for each in results]
    if call.name in _EXPANDING:
        layouts = [(t, tag) for t, tag in zip(call.tensors, tags, strict=True) if isinstance(tag, Layout)]
        for tensor, layout in layouts[:1]:
            found = [tag or layout.at(layout.dim + results[0].ndim - tensor.ndim) for tag in found]
    shapes = 0 if analysis.reads else hash(tuple(filter(None, map(_for_one_sample, results, found))))
    whole = [number for number in call.numbers if isinstance(number, int)]
    amount = sum(abs(x) * at for at, x in enumerate(call.numbers, 1) if isinstance(x, float) and abs(x) < 1e30)
    finding = Finding(found, None, analysis.reads, shapes, hash((shapes, *whole)), amount, SUMMED in found)
    return finding, result, not (analysis.read_a_number and any(tags))


def _for_one_sample(tensor: Tensor, tag: Any) -> tuple[int, ...]:
    if not isinstance(tag, Layout):
        return () if isinstance(tag, Own) else tuple(tensor.shape)
    return *tag[:4], *tensor.shape[: tag.dim], *tensor.shape[tag.dim + 1 :]


def place_in_memory(tensor: Tensor) -> Any:
    """The same for a tensor and for what autograd makes of it, in backward or as a Function's result."""
    if tensor.layout != torch.strided or not internals.has_storage(tensor) or tensor.is_nested:
        return None
    return internals.storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


class _Analysis(internals.UncompiledDispatchMode):
    def __init__(self, call: TorchCall, tags: Sequence[Tag], seeded: bool) -> None:
        super().__init__()
        self.reads = self.read_a_number = False
        self._seeded = seeded
        self._tags: dict[int, tuple[Tensor, Any]] = {}
        self._by_memory: dict[Any, Any] = {}
        for tensor, tag in zip(call.tensors, tags, strict=True):
            self._set(tensor, tag)
        # torch drops the leading ones of a value that is assigned by an index, and so a selection of a single row.
        by_tensor = call.name == "__setitem__" and len(call.tensors) > 2 and call.tensors[-1] is call.args[2]
        self._assigned = call.tensors[-1] if by_tensor and isinstance(tags[-1], Layout) and tags[-1].dim == 0 else None
        self._shared = [tensor for tensor, tag in zip(call.tensors, tags, strict=True) if not tag]

    def _set(self, tensor: Tensor, tag: Any) -> None:
        self._tags[id(tensor)] = tensor, tag
        if place := place_in_memory(tensor):
            self._by_memory[place] = tag

    def tag(self, tensor: Tensor) -> Any:
        entry = self._tags.get(id(tensor))
        return entry[1] if entry else self._by_memory.get(place_in_memory(tensor))

    def assign(self, tags: Any, result: Any) -> None:
        for place, tensor in enumerate(tensors_in(result)):
            tag = (tags[place] if place < len(tags) else None) if isinstance(tags, list) else tags
            self._set(tensor, None if isinstance(tag, Layout) and tag.dim >= tensor.ndim else tag)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._assigned is not None:
            if func is torch.ops.aten.view.default and args[0] is self._assigned:
                return func(*args)
            if func is torch.ops.aten.index_put_.default and self._assigned.shape[0] == 1:
                args = (*args[:2], self._assigned, *args[3:])
        op = Operation(func, args, kwargs or {}, self.tag)
        # Inference mode leaves composite operations whole.
        if internals.is_composite(func):
            with self:
                if (result := func.decompose(*args, **op.kwargs)) is not NotImplemented:
                    return result
        if op.draws and not self._seeded:
            raise WouldDraw
        tags = [tag for tag in map(self.tag, op.tensors) if tag]
        self.read_a_number |= op.name == "_local_scalar_dense"
        if not _BY_VALUES.isdisjoint(func.tags):
            self.reads = True
        found = self._rule(op, tags) if tags else None
        if found and op.mutates and not self.tag(op.first):
            self._write(op, found)
        self.assign(found, op.result)
        return op.result

    def _rule(self, op: Operation, tags: list[Any]) -> Any:
        if SUMMED in tags:
            if op.name not in rules.VIEWS:
                raise Reduces(op)
            return SUMMED
        if owners := [tag.samples for tag in tags if isinstance(tag, Own)]:
            if len(owners) < len(tags) or len(samples := frozenset().union(*owners)) > 1:
                raise Crosses
            return Own(samples)
        if op.name not in _TAKE_POSITIONS and any(map(operator.attrgetter("positions"), tags)):
            raise Crosses
        return (rules.rule_for(op.func, op.name) or experiment.tried)(op)

    def _write(self, op: Operation, tag: Any) -> None:
        """Samples are written into a tensor that had none."""
        storage = (place_in_memory(op.first) or [None])[0]
        if any((place_in_memory(each) or [0])[0] == storage for each in self._shared):
            raise Reduces(op) if isinstance(tag, Layout) else Crosses
        for tensor, old in list(self._tags.values()):
            if not old and (place_in_memory(tensor) or [0])[0] == storage:
                if isinstance(tag, Layout) and tensor.ndim != op.first.ndim:
                    raise Crosses
                self._set(tensor, tag)
