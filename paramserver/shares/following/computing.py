"""Carries out one torch call for a share: as it is, with an exchange, with the share's own random numbers, or later."""

import contextlib
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.shares import randomness
from paramserver.shares.doubt import Doubt
from paramserver.shares.following import analysis, batch_norm, draws, reductions
from paramserver.shares.following.analysis import Finding
from paramserver.shares.following.exchange import Exchange, ExchangeRequest, Live, alone
from paramserver.shares.following.operations import SUMMED, LooksUp, Reduces, WouldDraw
from paramserver.shares.following.pending import DeferredOperation, Formula, Pending
from paramserver.shares.following.reductions import BatchReduction
from paramserver.shares.following.tags import UNTAGGED, Layout, Own, Rows, Tags
from paramserver.shares.following.torch_calls import TorchCall, tensors_in, with_results
from paramserver.shares.following.tracer import Tracer

Mark = tuple[int, float]
"""What a call adds to the share's path."""

MIXES = "Keep whatever mixes the batch's samples outside the target, and check `dim`."

_GATHERED_BYTES = 1 << 20
"""Of the whole batch. An operation with no summaries is given all of a tensor up to this size."""
_SMALL = 1 << 16
"""Elements. A larger operand is not worth copying in order to put an operation off."""
_SUMS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__"})
_DIFFERENCES = _SUMS | {"sub", "sub_", "__sub__", "__isub__", "cat", "stack"}
_SCALINGS = frozenset(
    """
    mul mul_ __mul__ __rmul__ __imul__ neg __neg__ sum mean matmul __matmul__ mm to type_as float double half
    bfloat16 clone detach contiguous view view_as reshape flatten squeeze unsqueeze t transpose permute __getitem__
    """.split()  # noqa: SIM905
) | {"get T", "get data"}
_FILLS = frozenset({"__setitem__", "masked_fill", "masked_fill_"})
_DIVISIONS = frozenset({"div", "div_", "__truediv__", "__itruediv__"})


class ShareContext(NamedTuple):
    place: int
    size: int
    total: int
    generators: list[Any]
    buffers: Mapping[int, Tensor]
    """By id."""
    own_statistics: bool = False
    """batch_norm="share"."""
    standing_for: Sequence[int] = ()
    """The sizes of the shares whose draws and statistics it has to repeat, if it is the whole batch."""
    purpose: str = ""
    drawn_on_cpu: Container[int] = ()
    """The places of the shares whose draws are made on the CPU, where every machine can repeat them."""


class Computing(Tracer):
    def __init__(self, share: ShareContext, exchange: Exchange) -> None:
        super().__init__()
        self.share, self.tags = share, Tags()
        self.exchanges, self.first_exchange = 0, ""
        self.exchanges_gradients = False
        """Its backward cannot be computed without the other shares'."""
        self.normalization: str | None = None
        """Where it first needed the whole batch's statistics."""
        self.averaged: dict[int, Tensor] = {}
        """Running statistics that the share moved by its own. The mean of the shares' is to count."""
        self.repeatable = self.comparable = True
        """Whether a run on the whole batch can make the same draws: in earnest, and in a check."""
        self.as_plain = True
        """Whether it gives the very numbers that the target gives for the same samples when it is not followed."""
        self._exchange = exchange
        self._draws = draws.Draws(share.generators, share.place, by_site=share.purpose == "check")

    def run(self, work: Callable[[], Any]) -> Any:
        self._draws.begin()
        return super().run(work)

    def where(self) -> str:
        return self.locator.describe(self.current)

    def crossing(self) -> Doubt:
        return Doubt(f"{self.where()} reads across the samples of the batch", MIXES)

    def pending_in_function(self) -> Doubt:
        cause = f"at {self.where()}, an autograd Function or a checkpoint has been given a reduction over the batch"
        return Doubt(cause, "Move the reduction inside it.")

    def tag_all(self, result: Any, tag: Any) -> None:
        for tensor in tensors_in(result):
            self.tags.set(tensor, tag)

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        call = TorchCall(func, args, kwargs)
        return self.compute(call, [self._known(each) for each in call.tensors], 0)[0]

    def _known(self, tensor: Tensor) -> Any:
        return None if (tag := self.tags.get(tensor)) is UNTAGGED else tag

    def compute(self, call: TorchCall, tags: list[Any], site: int, *, sizes: bool = False) -> tuple[Any, Mark]:
        """With `sizes`, its numbers are rightly the share's own."""
        for tag in tags:
            if tag is not None and type(tag) is not Layout:
                if (done := self._beyond_layouts(call, tags)) is not None:
                    return done
                call, tags = self.resolved(call, [self.settled(*each) for each in zip(call.tensors, tags, strict=True)])
                break
        finding, result = analysis.run(call, tags)
        if finding.stop is None and not finding.summed:
            if call.name == "set data":
                self.tags.set(call.tensors[0], tags[1])
            elif type(result) is Tensor and finding.tags:
                self.tags.set(result, finding.tags[0])
            else:
                self._tag_results(result, finding)
            return result, (finding.shapes, 0.0) if sizes else (finding.numbers, finding.amount)
        if finding.stop is None:
            if set(finding.tags) != {SUMMED} or call.written is not None:
                raise self.crossing()
            return self.reduced(reductions.summed(result)), (finding.numbers, finding.amount)
        if isinstance(finding.stop, WouldDraw):
            return self._draw(call, tags, site)
        if isinstance(finding.stop, Reduces):
            return self._reduce(call, tags, finding.stop), (0, sum(abs(x) for x in call.numbers if abs(x) < 1e30))
        if isinstance(finding.stop, LooksUp) and type(tags[0]) is Layout:
            return self.compute(self._with_wholes(call, [tags[0], *[None] * len(tags[1:])]), [None, *tags[1:]], site)
        raise self.crossing()

    def _tag_results(self, result: Any, finding: Finding) -> None:
        results = list(tensors_in(result))
        # The number of results may depend on values, where none has samples.
        for tensor, tag in zip(results, [*finding.tags, *[None] * len(results)], strict=False):
            self.tags.set(tensor, tag)

    # Sums over a Python loop, and pending values

    def _beyond_layouts(self, call: TorchCall, tags: list[Any]) -> tuple[Any, Mark] | None:
        """None if the call has to be made with real values."""
        owners = [tag.samples for tag in tags if type(tag) is Own]
        if any(type(tag) is Layout for tag in tags):
            return None
        if owners and call.name in _SUMS and all(type(tag) is not Pending for tag in tags):
            total = Own(frozenset().union(*owners))
            if len(owners) == len(tags) or len(total.samples) < 2:
                if call.written is not None and total != tags[0] and not self._is_ours_alone(call.written):
                    raise self.crossing()
                if call.numbers and len(total.samples) > 1:
                    return None
                self.tag_all(result := call.run(), total)
                return result, (0, 0.0)
        tags = [self.settled(*each) for each in zip(call.tensors, tags, strict=True)] if owners else tags
        return None if any(type(tag) is Own for tag in tags) else self._put_off(call, tags)

    def settled(self, tensor: Tensor, tag: Any) -> Any:
        """A sum that a loop has made over all of the share's samples is a reduction like any other."""
        if type(tag) is not Own or len(tag.samples) < 2:
            return tag
        if len(tag.samples) < self.share.size:
            raise self.crossing()
        self.tags.set(tensor, pending := self.pending(reductions.summed(tensor.clone())))
        return pending

    def _is_ours_alone(self, tensor: Tensor) -> bool:
        """So that giving it another tag leaves no view of it behind."""
        return id(tensor) not in self.held and internals.is_sole_user_of_memory(tensor)

    def _at_once(self) -> bool:
        """What is computed again in backward must be computed alike, and a Function's graph is not ours to extend."""
        if self.in_backward:
            return torch.is_grad_enabled()
        return internals.under_saved_tensor_hooks() or internals.in_autograd_function()

    def _put_off(self, call: TorchCall, tags: list[Any]) -> tuple[Any, Mark] | None:
        written = call.written
        fixed = [tensor for tensor, tag in zip(call.tensors, tags, strict=True) if not tag]
        linear = self._is_linear(call, tags)
        if self._at_once() or call.name == "set data" or (not linear and any(each.numel() > _SMALL for each in fixed)):
            return None
        if written is not None and not self._is_ours_alone(written):
            return None
        # Copies, since the target may change these before the value is worked out.
        operands = [tag or (t if t.numel() > _SMALL else t.clone()) for t, tag in zip(call.tensors, tags, strict=True)]
        at = next((at for at, tensor in enumerate(call.tensors) if tensor is written), None)
        trial = call if written is None else call.with_tensors([t.clone() if t is written else t for t in call.tensors])
        try:
            finding, result = analysis.run(trial, [None] * len(tags))
        except (RuntimeError, ValueError, IndexError):
            # One share's values may not suit it, as with a covariance that is singular.
            return None
        if finding.stop or finding.reads or not (finding.tags or written is not None):
            return None
        step = DeferredOperation(functools.partial(_on_copies, call.later(), at), operands=operands, linear=linear)
        result = result if written is None else call.run()
        for place, tensor in enumerate(tensors_in(result if written is None else written)):
            if written is not None or not any(tensor is each for each in call.tensors):
                self.tags.set(tensor, Pending(step, place))
        return result, (finding.numbers, finding.amount)

    @staticmethod
    def _is_linear(call: TorchCall, tags: Sequence[Any]) -> bool:
        pending = [tag for tag in tags if tag]
        if not all(tag.step.linear for tag in pending):
            return False
        if call.name in _DIFFERENCES:
            return len(pending) == len(tags) > 1
        divided = call.name in _DIVISIONS and bool(tags[0]) and not call.kwargs
        zeroed = call.name in _FILLS and bool(tags[0]) and type(call.args[-1]) in (int, float) and not call.args[-1]
        return len(pending) == 1 and (call.name in _SCALINGS or divided or zeroed)

    def pending(self, reduction: BatchReduction) -> Pending:
        return Pending(DeferredOperation(reduction.combine, summaries=reduction.summaries, linear=reduction.linear))

    def reduced(self, reduction: BatchReduction) -> Any:
        step = self.pending(reduction).step
        own = [[each] for each in step.summaries]
        result = own[0][0].clone() if reduction.linear else reduction.combine(own)
        places = [Pending(step, place) for place, _ in enumerate(tensors_in(result))]
        if self._at_once():
            differentiable = any(each.requires_grad for each in tensors_in(result))
            result = with_results(result, iter(self.exchange(places, differentiable=differentiable)))
        for tensor, tag in zip(tensors_in(result), places, strict=True):
            self.tags.set(tensor, None if self._at_once() else tag)
        return result

    def resolved(self, call: TorchCall, tags: list[Any]) -> tuple[TorchCall, list[Any]]:
        """With the whole batch's value in place of each pending one."""
        waiting = [(tensor, tag) for tensor, tag in zip(call.tensors, tags, strict=True) if type(tag) is Pending]
        if not waiting:
            return call, tags
        wanted = any(tensor.requires_grad for tensor, _ in waiting)
        if wanted and internals.in_autograd_function():
            raise self.pending_in_function()
        written = next((tensor for tensor, _ in waiting if tensor is call.written), None)
        if written is not None and not self._is_ours_alone(written):
            raise Doubt(f"{self.where()} changes a reduction over the batch in place", "Write it as a = a + b.")
        unknown = [tag for _, tag in waiting if tag.place not in tag.step.known]
        differentiable = wanted and torch.is_grad_enabled()
        found = dict(zip(unknown, self.exchange(unknown, differentiable=differentiable), strict=True))
        for tag, value in found.items() if differentiable or not wanted else ():
            tag.step.known[tag.place] = value
        values = {id(tensor): found[tag] if tag in found else tag.step.known[tag.place] for tensor, tag in waiting}
        if written is not None:
            self.tags.set(written.copy_(values.pop(id(written))), None)
        call = call.with_tensors([values.get(id(tensor), tensor) for tensor in call.tensors])
        return call, [None if type(tag) is Pending else tag for tag in tags]

    def exchange(self, wanted: Sequence[Pending], *, differentiable: bool, number: int | None = None) -> list[Tensor]:
        summaries: list[Tensor] = []
        constants: list[Tensor] = []
        formula = Formula(wanted, summaries, constants)
        with analysis.own_saved_tensors():
            if not summaries:
                values = formula.evaluate([], constants)
            else:
                self.exchanges, self.first_exchange = self.exchanges + 1, self.first_exchange or self.where()
                self.exchanges_gradients |= differentiable or self.in_backward
                request = ExchangeRequest(number or self.exchanges, formula, summaries, constants, differentiable)
                values = self._exchange.values(request)
        self.tag_all(values, None)
        return values

    # Reductions

    def _reduce(self, call: TorchCall, tags: list[Any], found: Reduces) -> Any:
        share, layouts = self.share, [tag for tag in tags if tag]
        if any(type(tag) is not Layout or tag.positions for tag in layouts):
            raise self.crossing()
        part = None if layouts[0].rows else share.size / share.total
        if len(tags) == 1 and (reduction := reductions.of(call, found, part)):
            return self.reduced(reduction)
        self.tag_all(result := self._with_wholes(call, tags).run(), None)
        return result

    def _with_wholes(self, call: TorchCall, tags: Sequence[Any]) -> TorchCall:
        """With the whole batch's tensor in place of each that has a tag."""
        share, parts = self.share, [(tensor, tag) for tensor, tag in zip(call.tensors, tags, strict=True) if tag]
        if any(tag.rows is Rows.SHUFFLED or tag.positions or tensor is call.written for tensor, tag in parts):
            raise self.crossing()
        if sum(tensor.nbytes for tensor, _ in parts) * share.total > _GATHERED_BYTES * share.size:
            raise Doubt(
                f"{self.where()} needs all of a large tensor's samples at once",
                "Write it with sums, means or extremes, as in amax, or keep it outside the target.",
            )
        pending = [self.pending(reductions.gathered_whole(*each)) for each in parts]
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor, _ in parts)
        values = self.exchange(pending, differentiable=differentiable)
        wholes = {id(tensor): whole for (tensor, _), whole in zip(parts, values, strict=True)}
        return call.with_tensors([wholes.get(id(tensor), tensor) for tensor in call.tensors])

    def normalize(self, call: TorchCall, tags: list[Any], given: Mapping[str, Any]) -> Any:
        """`batch_norm` or `instance_norm`, while it takes its statistics from its input."""
        layout, running = tags[0], [each for key, each in given.items() if "running" in key and each is not None]
        if type(layout) is not Layout or (layout.dim == 1 and call.name == "batch_norm"):
            return self.compute(call, tags, 0)[0]
        if any(tags[1:]) or layout.positions:
            raise self.crossing()
        if call.name == "instance_norm" or self.share.own_statistics:
            if not all(id(each) in self.share.buffers for each in running):
                raise Doubt(f"{self.where()} keeps running statistics that are not buffers", "Register them as such.")
            self.averaged |= {id(each): each for each in running}
            return self._by_share(call, tags, lambda each, _: analysis.run(each, tags))[0]
        self.normalization = self.normalization or self.where()
        if isinstance(self._exchange, Live) and self._exchange.gather is alone and not self.share.purpose:
            result = call.run()
        else:
            number = self.exchanges + 1
            self.exchanges_gradients |= torch.is_grad_enabled() and given["input"].requires_grad

            def resolve(reduction: BatchReduction, backward: bool) -> Tensor:
                wanted = [self.pending(reduction)]
                return self.exchange(wanted, differentiable=False, number=~number if backward else number)[0]

            result = batch_norm.normalized(given, resolve)
        self.tags.set(result, layout)
        return result

    # Draws

    def _draw(self, call: TorchCall, tags: list[Any], site: int) -> tuple[Any, Mark]:
        if not any(tags):
            finding, result = self._drawn(call, tags, self.share.place, reseeds=False)
            self._tag_results(result, finding)
            # Another kind of device draws other numbers from the same state.
            elsewhere = () if self.share.place in self.share.drawn_on_cpu else tensors_in(result)
            excerpts = [each.detach().flatten()[:16].abs().sum() for each in elsewhere if not each.is_cpu]
            return result, (finding.numbers, finding.amount + sum(map(float, excerpts)))
        if any(type(tag) is Own for tag in tags):
            return self.draw_unevenly(call, tags, site)
        number = self._draws.number(call)

        def draw(each: TorchCall, place: int) -> tuple[Finding, Any]:
            with self._draws.seeded(each, hash((number, place))):
                return self._drawn(each, tags, place)

        return self._by_share(call, tags, draw)

    def draw_unevenly(self, call: TorchCall, tags: list[Any], site: int) -> tuple[Any, Mark]:
        if self.in_backward or internals.under_saved_tensor_hooks():
            raise Doubt(f"{self.where()} draws in a loop over the samples, under checkpointing", "Draw at once.")
        self.repeatable = self.as_plain = False
        with self._draws.seeded(call, self._draws.uneven_seed(call, site)):
            finding, result = (
                (Finding(), call.run()) if draws.generator_of(call) else self._drawn(call, tags, self.share.place)
            )
        self._tag_results(result, finding)
        return result, (0, 0.0)

    def run_for_all(self, call: TorchCall) -> Any:
        """A call with no samples among its operands, which may be a draw."""
        tags, place = [None] * len(call.tensors), self.share.place
        if place in self.share.drawn_on_cpu and draws.device_of(call).type != "cpu":
            finding, result = analysis.run(call, tags)
            if not finding.stop:
                return result
            if isinstance(finding.stop, WouldDraw):
                return self._drawn(call, tags, place, reseeds=False)[1]
        return call.run()

    def _drawn(self, call: TorchCall, tags: list[Any], place: int, *, reseeds: bool = True) -> tuple[Finding, Any]:
        device, written, own = draws.device_of(call), call.written, call.kwargs.get("generator")
        if device.type == "cpu" or place not in self.share.drawn_on_cpu or (own and own.device.type != "cpu"):
            return analysis.run(call, tags, seeded=True)
        on_cpu = call.with_tensors([each.cpu() for each in call.tensors])
        if "device" in call.kwargs or not call.tensors:
            on_cpu = TorchCall(on_cpu.func, on_cpu.args, on_cpu.kwargs | {"device": "cpu"})
        seed = (own or randomness.of_device(device)).initial_seed()
        with self._draws.seeded(on_cpu, seed) if reseeds else contextlib.nullcontext():
            finding, result = analysis.run(on_cpu, tags, seeded=True)
        moved = with_results(result, (each.to(device) for each in tensors_in(result)))
        return finding, moved if written is None or finding.stop else written.copy_(moved)

    def _by_share(
        self, call: TorchCall, tags: list[Any], run: Callable[[TorchCall, int], tuple[Finding, Any]]
    ) -> tuple[Any, Mark]:
        """For what rightly depends on how the batch is cut. The whole batch does it for each share in turn."""
        share, ragged = self.share, any(tag and tag.rows for tag in tags)
        self.as_plain = False
        if ragged:
            self.repeatable = self.comparable = False
        if not share.standing_for or ragged:
            finding, result = run(call, share.place)
        else:
            results, start, written = [], 0, call.written
            for size in share.standing_for:
                cut = [tag.cut(t, start, size).clone() if tag else t for t, tag in zip(call.tensors, tags, strict=True)]
                finding, part = run(call.with_tensors(cut), start)
                results.append(part)
                start += size
            columns = zip(finding.tags, *map(tensors_in, results), strict=False)
            joined = (tag.joined(parts) if type(tag) is Layout else parts[0] for tag, *parts in columns)
            result = with_results(results[0], joined)
            result = result if written is None or finding.stop else written.copy_(result)
        if finding.stop or finding.summed:
            raise self.crossing()
        self._tag_results(result, finding)
        return result, (finding.numbers, finding.amount)


def _on_copies(run: Callable[[Sequence[Tensor]], Any], written: int | None, values: Sequence[Tensor]) -> Any:
    if written is None:
        return run(values)
    copies = [each.clone() if at == written else each for at, each in enumerate(values)]
    run(copies)
    return copies[written]
