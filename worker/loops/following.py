"""Follows a turn's share of the batch to its loss, and gives its batch normalization the whole batch's statistics.

The loop's body runs once for each share, so there is no second run to compare with, as there is under `parallel`. Where
the samples' place cannot be told, it goes on knowing only that a tensor comes from the batch.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paramserver.core import cutting
from paramserver.protocol import limits
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import internals
from paramserver.shares import trees
from paramserver.shares.following import analysis, batch_norm, layers, losses
from paramserver.shares.following.exchange import Gather
from paramserver.shares.following.operations import SUMMED, Reduces, WouldDraw
from paramserver.shares.following.reductions import BatchReduction
from paramserver.shares.following.sites import Locator
from paramserver.shares.following.survey import is_number_read
from paramserver.shares.following.tags import UNTAGGED, Layout, Own, Tags
from paramserver.shares.following.torch_calls import READS, TorchCall, classify, functions, tensors_in
from paramserver.worker.loops.alike import Alike
from paramserver.worker.loops.loading import Turn
from paramserver.worker.loops.watch.mode import BackgroundMode

_SOMEWHERE = "somewhere"
"""The tag of a tensor that has the samples, but not where the rules could follow."""
_BY_INDEX = ("__getitem__", "__setitem__", "gather", "index_", "scatter", "masked_scatter", "take", "stack", "cat")
_LINEAR = frozenset({"sum", "nansum", "mean"})
_DIVISIONS = frozenset({"div", "div_", "__truediv__", "__itruediv__"})
_SUMS = frozenset({"add", "sub", "rsub", "radd", "iadd", "isub", "lerp", "copy", "set data"})
_SCALINGS = frozenset(
    {"mul", "rmul", "imul", "div", "truediv", "itruediv", "neg", "detach", "clone", "to", "float", "double", "get data"}
    | {"view", "reshape", "squeeze", "unsqueeze", "flatten"}
)


@dataclass(eq=False)
class _Term:
    where: str
    entries: int
    """That it is a mean of, or 1 for a sum."""
    is_mean: bool
    scaled: bool = False
    gradients: list[Tensor] = field(default_factory=list)

    def factor(self) -> float:
        return sum(float(each.detach().abs().sum()) for each in self.gradients) / (self.entries or float("inf"))


class _Reduced(NamedTuple):
    terms: tuple[_Term, ...] = ()
    averages: bool = False
    """The mean of the shares' values is the batch's, which is how buffers are merged."""


class _Mixed(NamedTuple):
    why: str


class TurnFollower(BackgroundMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model, self._locator, self._normalizes = model, Locator(), False
        self._eagerly, self._loss = contextlib.ExitStack(), ""
        self._mixes: str | None = None
        self._scale: float | None = None
        self._without_rows: set[int] = set()
        """The places in a batch whose tensor has been seen not to have the samples first."""

    def begin(self, turn: Turn, version: int, gather: Gather | None, *, own_statistics: bool) -> None:
        """With no `gather`, the turn is a piece of `max_share`."""
        samples = turn.samples
        self._samples, self._gather, self._own_statistics = samples, gather, own_statistics
        self._tags, self._terms = Tags(), list[_Term]()
        self._mixes = "its collate_fn needs the whole batch, and gives what cannot be cut" if turn.uncut else None
        self._exchanges, self._scale, self._alike = 0, None, Alike(self._model, samples, self._locator)
        tensors = list(_tensors(turn.batch))
        with_rows = {place for place, tensor in enumerate(tensors) if tensor.shape[:1] == (samples,)}
        self._without_rows |= set(range(len(tensors))) - with_rows
        # A sequence that comes first may happen to be as long as the share is large.
        self._rows = None if with_rows & self._without_rows else (samples,)
        for place, tensor in enumerate(tensors):
            known = place in with_rows - self._without_rows
            self._tags.set(tensor, Layout(0) if known else _SOMEWHERE if tensor.ndim else None)
        # Compiled code hides its operations, so some turns go without it, and all that have BatchNorm.
        if internals.COMPILER in sys.modules and (version & (version - 1) == 0 or self._has_batch_norm()):
            self._eagerly.enter_context(torch.compiler.set_stance("force_eager"))
        self.start()

    def _has_batch_norm(self) -> bool:
        modules = (each for each in self._model.modules() if each.training)
        return not self._own_statistics and (self._normalizes or any(hasattr(m, "running_var") for m in modules))

    def stop(self) -> None:
        super().stop()
        self._eagerly.close()
        self._locator.release()

    def end(self, weight: float) -> cutting.TurnLoss:
        self.stop()
        terms = [
            cutting.Term(each.where, each.factor(), _rounding(each.gradients[0]), each.is_mean and not each.scaled)
            for each in self._terms
        ]
        if self._scale and not terms:
            terms.append(cutting.Term("the loss behind BatchNorm", 1 / self._scale, 1e-9, is_mean=True))
        terms += self._alike.terms.values()
        for name, buffer in self._model.named_buffers():
            if type(tag := self._tags.get(buffer)) in (_Reduced, _Mixed) and not _averages(tag):
                self._refuse_a_buffer(buffer, f"the buffer {name} is given a reduction over the share")
        if len(terms) > limits.TERMS:
            self._mixes = f"its loss has more than {limits.TERMS} reductions over the batch"
        return cutting.TurnLoss(self._samples, weight, terms[: limits.TERMS], self._mixes)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if not self.active or (functions.get(func) or classify(func)).plain or internals.transform():
            return func(*args, **kwargs)
        return self._follow(TorchCall(func, args, kwargs))

    def _apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return self._follow(TorchCall(func, args, kwargs), self._loss)

    def _tag(self, tensor: Tensor) -> Any:
        if (tag := self._tags.get(tensor)) is not UNTAGGED:
            return tag
        # From compiled code or an autograd Function.
        return Layout(0) if tensor.grad_fn is not None and tensor.shape[:1] == self._rows else None

    def _follow(self, call: TorchCall, name: str = "") -> Any:
        tags, name = list(map(self._tag, call.tensors)), name or call.name
        if name in ("backward", "grad"):
            return self._backward(call)
        if name == "batch_norm" and not self._own_statistics and (given := layers.normalization(call))["training"]:
            return self._tagged(call, self._normalize(call, given), tags[0])
        if (written := call.written) is not None and self._alike.is_a_buffer(written):
            self._note_a_buffer(call, [tag for tag in tags if tag], written)
        if not any(tags):
            self._alike.made(call, result := call.run())
            return self._tagged(call, result, self._made(call, result))
        if self._alike.left_torch:
            self._alike.used(call, [each for each in call.tensors if self._tags.get(each) is UNTAGGED])
        self._alike.left_torch |= name in READS and type(tags[0]) is not _Reduced and not is_number_read(call)
        for tag in (tag for tag in tags if type(tag) is _Mixed):
            return self._tagged(call, call.run(), tag)
        if reduced := [tag for tag in tags if type(tag) is _Reduced]:
            return self._tagged(call, result := call.run(), self._after_reducing(call, tags, reduced, result))
        if call.kwargs and losses.is_reduced(call):
            self._loss = name
            return losses.rewritten(call, self._apply)
        if _SOMEWHERE in tags:
            return self._unfollowed(call, call.run(), name)
        finding, result = analysis.run(call, tags)
        if isinstance(finding.stop, WouldDraw):
            finding, result = analysis.run(call, tags, seeded=True)
        if finding.stop is None:
            for tensor, tag in zip(tensors_in(result), finding.tags, strict=False):
                self._tags.set(tensor, self._reduced(call, tensor, name) if tag is SUMMED else _known(tag))
            return result
        result = call.run()
        # An index that was made from the share's size has no tag.
        by_tensor = call.name.startswith(_BY_INDEX) and len(call.tensors) > 1 and not all(tags)
        if by_tensor or call.name == "__setitem__":
            return self._unfollowed(call, result, name)
        if isinstance(finding.stop, Reduces):
            return self._tagged(call, result, self._reduced(call, result, name))
        return self._tagged(call, result, _Mixed(f"{self._locator.describe(name)} reads across the samples"))

    def _tagged(self, call: TorchCall, result: Any, tag: Any) -> Any:
        for tensor in tensors_in(call.written if result is None else result):
            self._tags.set(tensor, tag)
        return result

    def _made(self, call: TorchCall, result: Any) -> Any:
        """From Python's values, such as the share's indices or texts."""
        if not isinstance(result, Tensor) or result.shape[:1] != (self._samples,):
            return None
        if call.name == "randperm":
            return _Mixed(f"{self._locator.describe(call.name)} pairs samples of one share")
        listed = call.name == "__getitem__" and isinstance(call.args[1], list | np.ndarray)
        return _SOMEWHERE if listed or call.from_data else None

    def _note_a_buffer(self, call: TorchCall, tags: Sequence[Any], buffer: Tensor) -> None:
        """Buffers are merged element by element, which is right for a mean over the batch and for a sample's row."""
        name = call.name
        if not tags:
            self._alike.counted(call)
        elif name not in ("batch_norm", "instance_norm") and not _keeps_means(call, tags):
            by_rows = name.startswith(_BY_INDEX) and "add" not in name and "reduce" not in name
            by_rows = by_rows and (name != "__setitem__" or not isinstance(call.args[1], slice | int))
            if not by_rows or any(type(tag) in (_Reduced, _Mixed) for tag in tags):
                self._refuse_a_buffer(buffer, f"{self._locator.describe(name)} puts what only a share has in a buffer")

    def _refuse_a_buffer(self, buffer: Tensor, why: str) -> None:
        if not self._mixes and self._alike.is_merged(buffer):
            self._mixes = why

    def _unfollowed(self, call: TorchCall, result: Any, name: str) -> Any:
        for tensor in tensors_in(call.written if result is None else result):
            if not tensor.ndim and call.name in _LINEAR and call.tensors[0].ndim:
                self._tags.set(tensor, self._reduced(call, tensor, name))
            else:
                has_rows = tensor.shape[:1] == self._rows and tensor.requires_grad
                self._tags.set(tensor, Layout(0) if has_rows else _SOMEWHERE)
        return result

    def _reduced(self, call: TorchCall, result: Any, name: str) -> Any:
        results = [each for each in tensors_in(result) if each.requires_grad]
        if not results:
            return _Reduced(averages=call.name == "mean")
        where = self._locator.describe(name)
        if call.name not in _LINEAR and len(call.tensors) < 2:
            return _Mixed(f"{where} is neither a sum nor a mean over the samples")
        is_mean = call.name == "mean"
        term = _Term(where, call.tensors[0].numel() // max(1, results[0].numel()) if is_mean else 1, is_mean)
        terms = self._terms
        results[0].register_hook(lambda gradient: _note(terms, term, gradient))
        return _Reduced((term,), is_mean)

    def _after_reducing(self, call: TorchCall, tags: Sequence[Any], reduced: Sequence[_Reduced], result: Any) -> Any:
        if any(tag and type(tag) is not _Reduced for tag in tags):
            return _Mixed(f"{self._locator.describe(call.name)} gives each sample a reduction over its share")
        terms = tuple(dict.fromkeys(term for each in reduced for term in each.terms))
        for term in terms if call.numbers or not all(tags) else ():
            term.scaled = True
        for tensor in (each for each, tag in zip(call.tensors, tags, strict=True) if not tag):
            if terms and call.name.strip("_") in _SUMS:
                self._alike.added(call, tensor, result)
        for term in reduced[0].terms if call.name in _DIVISIONS and len(reduced) == 2 else ():
            term.is_mean = True
        return _Reduced(terms, _keeps_means(call, reduced))

    def _backward(self, call: TorchCall) -> Any:
        self._alike.backward()
        for tensor in tensors_in(call.args[0]):
            self._mixes = self._mixes or (tag.why if type(tag := self._tag(tensor)) is _Mixed else None)
            self._alike.added(call, tensor, tensor)
        if self._exchanges and call.kwargs.get("create_graph"):
            self._mixes = self._mixes or "it differentiates twice through BatchNorm"
        result = call.run()
        if call.name == "grad" and call.kwargs.get("create_graph"):
            # What was summed only in order to take each sample's derivative is no part of the loss.
            for term in self._terms:
                term.gradients.clear()
            self._terms.clear()
            for gradient, tensor in zip(result, tensors_in(call.args[1]), strict=False):
                self._tagged(call, gradient, self._tag(tensor))
        return result

    def _normalize(self, call: TorchCall, given: Mapping[str, Any]) -> Any:
        self._normalizes, gather = True, self._gather
        if gather is None:
            raise UsageError(
                f"{self._locator.describe(call.name)} needs the whole batch's statistics, which the pieces of "
                'max_share cannot exchange. Pass batch_norm="share" to join(), so that each piece uses its own. Or '
                "raise max_share."
            )
        if internals.under_saved_tensor_hooks() or internals.in_autograd_function():
            self._mixes = self._mixes or "it has BatchNorm under checkpointing"
        if self._mixes:
            return call.run()
        self._exchanges = number = self._exchanges + 1

        def resolve(reduction: BatchReduction, backward: bool) -> Tensor:
            # The share's gradient will be multiplied by its weight, which is in proportion to this.
            scale = self._weight_so_far() if backward else 1.0
            own = reduction.summaries[0] * scale if scale else torch.zeros_like(reduction.summaries[0])
            shares, _ = gather(~number if backward else number, [[own]])
            total: Tensor = reduction.combine([[share[0] for share in shares]])
            return total / (scale or 1.0)

        return batch_norm.normalized(given, resolve, lambda: bool(self._mixes))

    def _weight_so_far(self) -> float:
        """The script gives its weight only after backward."""
        if self._scale is None:
            factor = self._terms[0].factor() if self._terms else 1 / self._samples
            self._scale = 1 / factor if 0 < factor < float("inf") else 0.0
        return self._scale


def refuse_pieces(pieces: Sequence[cutting.TurnLoss], known: str | None = None) -> None:
    """Those of one whole batch, which `max_share` leaves no other way to compute."""
    if len(pieces) > 1 and (reason := known or cutting.objection(pieces)):
        raise UsageError(f"The pieces of max_share do not add up to their batch, because {reason}. Or raise max_share.")


def _note(terms: list[_Term], term: _Term, gradient: Tensor | None) -> None:
    if gradient is not None:
        terms += [] if term.gradients else [term]
        term.gradients.append(gradient)


def _averages(tag: Any) -> bool:
    return type(tag) is _Reduced and tag.averages


def _keeps_means(call: TorchCall, tags: Sequence[Any]) -> bool:
    name = call.name.strip("_")
    return all(map(_averages, tags)) and (name in _SUMS or (name in _SCALINGS and len(tags) == 1))


def _known(tag: Any) -> Any:
    return _SOMEWHERE if type(tag) is Own else tag


def _rounding(gradient: Tensor) -> float:
    return max(1e-10, 16 * torch.finfo(gradient.dtype).eps) if gradient.element_size() > 2 else 1e-2


def _tensors(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif (parts := trees.children(batch, fields=True)) is not None:
        for part in parts.values():
            yield from _tensors(part)
