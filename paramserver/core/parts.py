"""Chooses what of a module to spread: all of it, or the parts that save the most time.

A part is a submodule, or a run of a `Sequential`'s children. The server computes the rest for the whole batch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from paramserver.core import forecast
from paramserver.core.forecast import CallCost, Network

SMALLEST = 1 / 20
"""Of a call's time, or of its weights where times must not decide. Less is not worth a wait of its own."""

WORTH = 0.03
"""Of a call's time. A smaller saving is within the forecast's error, and no reason to prefer parts or to change."""

_ENDS = 12
"""The most places in a Sequential at which a run may begin or end."""


class Part(NamedTuple):
    path: str = ""
    """Of a submodule, as in `get_submodule`."""
    run: range | None = None

    def contains(self, other: "Part") -> bool:
        if self.path == other.path:
            return not self.run or (bool(other.run) and set(other.run or ()) <= set(self.run))
        return not self.run and (not self.path or other.path.startswith(f"{self.path}."))


WHOLE = Part()


@dataclass(eq=False)
class Profile:
    """A submodule's calls within one call of the module."""

    path: str
    work: CallCost
    """Of the mean call."""
    calls: int = 1
    children: list["Profile"] = field(default_factory=list)
    in_a_row: bool = False
    """Each child is given just what the one before returned."""
    barred: bool = False
    """The way in which it is called rules it out, as checkpointing does."""

    @property
    def seconds(self) -> float:
        return self.calls * self.work.alone


@dataclass
class Findings:
    """What spreading has shown of a module's parts."""

    refused: set[Part] = field(default_factory=set)
    measured: dict[Part, Mapping[str, Any]] = field(default_factory=dict)
    """Fields of its Work, to be used in place of the profile's."""
    dealt: bool = False
    """Its whole calls can go to other machines."""

    def allows(self, part: Part) -> bool:
        """Of a run that was refused, each half may be tried."""
        runs = [each.run for each in self.refused if each.run and each.path == part.path and part.run]
        return part not in self.refused and all(len({*run} & {*(part.run or ())}) <= len(run) // 2 for run in runs)


class Choice(NamedTuple):
    parts: tuple[Part, ...] = ()
    saving: float = 0.0
    """Seconds a call."""
    seconds: float = 0.0
    """That these parts take the server alone."""

    def __add__(self, other: "Choice") -> "Choice":  # type: ignore[override]
        return Choice(self.parts + other.parts, self.saving + other.saving, self.seconds + other.seconds)


_Saving = Callable[[Part, CallCost, int], float]
"""Of a part that is called so many times."""


def _joined(run: Sequence[Profile]) -> CallCost:
    first, last = run[0].work, run[-1].work
    summed = ("forward", "backward", "modules", "exchanges", "held", "trained", "compressed")
    totals = {name: sum(getattr(each.work, name) for each in run) for name in summed}
    gradients = first.inputs * (first.gradients > first.outputs) + min(last.gradients, last.outputs)
    return first._replace(outputs=last.outputs, gradients=gradients, **totals)


def _ends(children: Sequence[Profile]) -> list[int]:
    """Where the least passes from one child to the next, in each stretch of them."""
    inner, stretch = range(1, len(children)), -(-len(children) // _ENDS)
    stretches = (inner[start : start + stretch] for start in range(0, len(inner), stretch))
    return [0, *(min(each, key=lambda at: children[at].work.inputs) for each in stretches), len(children)]


class _Chooser(NamedTuple):
    findings: Findings
    saving: _Saving
    is_large: Callable[[CallCost, int], bool]
    margin: float
    """What a part must save, and by which parts must beat what they are part of."""

    def _alone(self, part: Part, work: CallCost, calls: int) -> Choice:
        saving = self.saving(part, work, calls) if self.is_large(work, calls) and self.findings.allows(part) else 0.0
        return Choice((part,), saving, calls * work.alone) if saving > self.margin else Choice()

    def best(self, node: Profile) -> Choice:
        if not self.is_large(node.work, node.calls):
            return Choice()
        whole = Choice() if node.barred else self._alone(Part(node.path), node.work, node.calls)
        parts = [self.best(each) for each in node.children]
        inner = self._with_runs(node, parts) if node.in_a_row else sum(parts, Choice())
        return inner if inner.saving > whole.saving + self.margin * bool(whole.parts) else whole

    def _with_runs(self, node: Profile, singly: Sequence[Choice]) -> Choice:
        children, ends = node.children, _ends(node.children)
        until = {0: Choice()}
        for before, end in pairwise(ends):
            options = [sum(singly[before:end], until[before])]
            for start in (start for start in until if 1 < end - start < len(children)):
                run = children[start:end]
                if not any(each.barred or Part(each.path) in self.findings.refused for each in run):
                    options.append(
                        until[start] + self._alone(Part(node.path, range(start, end)), _joined(run), node.calls)
                    )
            until[end] = max(options, key=lambda each: (each.saving, -len(each.parts)))
        return until[len(children)]


def _as_found(part: Part, work: CallCost, findings: Findings) -> CallCost:
    """How shares of a part compare with the model is taken to hold for its parts too."""
    for other, fields in findings.measured.items():
        if other.contains(part):
            work = work._replace(**{k: v for k, v in fields.items() if other == part or k in ("fixed", "growing")})
    return work


def choose(root: Profile, findings: Findings, network: Network, calls: float, *, batch: int = 1) -> Choice:
    """Nothing, if nothing is expected to gain. `calls` come between two updates. `batch` is a factor."""

    saving = partial(_saving, findings, network, calls, batch)
    is_large = lambda work, times: times * work.alone >= SMALLEST * root.seconds  # noqa: E731
    choice = _Chooser(findings, saving, is_large, WORTH * root.seconds).best(root)
    if findings.dealt and (WHOLE in findings.refused or root.work.samples * batch < 2):
        work = root.work._replace(calls=calls).scaled(batch)
        if (dealt := work.alone - forecast.dealt_seconds(work, network)) > choice.saving:
            return Choice((WHOLE,), dealt, root.seconds)
    return choice


def _saving(
    findings: Findings, network: Network, calls: float, batch: int, part: Part, work: CallCost, times: int
) -> float:
    work = _as_found(part, work, findings)._replace(calls=calls * times)
    work = work.scaled(batch) if batch > 1 else work
    return times * (work.alone - forecast.cut_seconds(work, network))


def saving_of(parts: Sequence[Part], root: Profile, findings: Findings, network: Network, calls: float) -> float:
    """Of an earlier choice, as things are now."""
    return sum(_saving(findings, network, calls, 1, *each) for each in candidates(root, parts))


def candidates(node: Profile, parts: Sequence[Part]) -> Iterator[tuple[Part, CallCost, int]]:
    """Each of these parts that the profile has, with its work and its number of calls."""
    for part in (part for part in parts if part.path == node.path):
        if not part.run or (node.in_a_row and part.run.stop <= len(node.children)):
            yield part, _joined(node.children[part.run.start : part.run.stop]) if part.run else node.work, node.calls
    for child in node.children:
        yield from candidates(child, parts)


def every(node: Profile) -> Iterator[Part]:
    """Each submodule."""
    yield Part(node.path)
    for child in node.children:
        yield from every(child)


def outermost(root: Profile, findings: Findings) -> Choice:
    """For even shares, under which a run must repeat exactly: all that is allowed, and has enough weights."""
    is_large = lambda work, _: work.held >= SMALLEST * root.work.held > 0  # noqa: E731
    return _Chooser(findings, lambda _, work, __: (work.held + work.modules) * (work.samples > 1), is_large, 0.0).best(
        root
    )
