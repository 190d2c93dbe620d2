"""What the checks of one kind of call have learned, and whether a call is within that."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from paramserver.shares import intermediates
from paramserver.shares.compute import Computed
from paramserver.shares.doubt import New, side_effect
from paramserver.shares.early import Guess
from paramserver.shares.following import sites
from paramserver.shares.following.sites import Keys, Knowledge, Site
from paramserver.shares.following.survey import ValuesRead
from paramserver.shares.following.tracer import Tracer
from paramserver.shares.joins import OUTPUTS, name_of

_SIZES = 8
"""So many sizes of batch are each checked. After that only one is that lies outside them."""
_UNANSWERED = 8
_WRONG = 1.2
"""So that a target whose guesses are always wrong tries one call in six."""


@dataclass
class Verdict:
    knowledge: Knowledge = field(default_factory=Knowledge)
    seen: set[int] = field(default_factory=lambda: {OUTPUTS})
    """The sites whose dependence on the size is known."""
    varying: set[int] = field(default_factory=set)
    """The branches that have gone both ways."""
    excused: set[int] = field(default_factory=set)
    drawn: set[int] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    """The names of what the target changes alike for any samples."""
    dtypes: set[torch.dtype] = field(default_factory=set)
    least: int = 1
    """Samples in a share."""
    reentrant: bool = False
    coupled: bool = False
    """Backward has to be followed, or has exchanges."""
    exchanges_gradients: bool = False
    exchanged: bool = False
    """The shares of some call have waited for each other."""
    changed_before_backward: bool = False
    """The script has changed the weights between a forward and its backward."""
    runs_in_backward: bool = False
    """Some of the target's Python code does."""
    edited_before_backward: bool = False
    """The script has changed something that such code may read, between a forward and its backward."""
    normalization: str | None = None
    by_python: bool = False
    """Python handles the samples somewhere, so that only numbers can show whether it mixes them."""
    made_differentiable: list[int] = field(default_factory=list)
    sources: intermediates.Sources = field(default_factory=dict)
    sizes: set[int] = field(default_factory=set)
    """Of the batches that were checked."""
    just_checked: bool = False
    thorough: bool = False
    """Checks compare gradients even where torch's own operations, all followed, leave no room for a difference."""
    owes_gradients: bool = False
    guess: Guess | None = None
    unanswered: int = 0
    """Calls since the backward that the guess is from."""
    wrong_guesses: float = 0
    """Lately, where that cost a backward."""
    _used: tuple[set[int], set[int]] = field(default_factory=lambda: (set(), set()))
    _marks: dict[int, tuple[int, float, bool]] = field(default_factory=dict)
    """What each site first added to a call's path."""
    _changing: set[tuple[int, int]] = field(default_factory=set)
    """The sites, and the parts of their marks, that a check has seen with another value than the first."""

    def ran(self, tracer: Tracer) -> None:
        """A share, on the server."""
        self.runs_in_backward |= tracer.runs_in_backward
        for known, used in zip(self._used, tracer.used, strict=True) if self.runs_in_backward else ():
            known |= used & tracer.held.keys()

    @property
    def indivisible(self) -> bool:
        """A share has exchanges that pieces of it could not make."""
        return bool(self.normalization) or self.exchanges_gradients

    @property
    def only_in_forward(self) -> set[int]:
        """The ids of the target's tensors that its backward's code does not use, though forward does."""
        return self._used[0] - self._used[1]

    def covers(self, size: int) -> bool:
        """`max(len(x), 10)` looks like a constant until a batch is larger."""
        return size in self.sizes or (len(self.sizes) >= _SIZES and min(self.sizes) < size < max(self.sizes))

    def next_guess(self) -> Guess | None:
        """Call it once for each call with gradients."""
        self.unanswered, self.wrong_guesses = self.unanswered + 1, 0.9 * self.wrong_guesses
        trusted = self.unanswered <= _UNANSWERED and self.wrong_guesses < _WRONG and not self.exchanges_gradients
        return self.guess if trusted else None

    def environment(self) -> dict[str, str | None]:
        return {name: os.environ.get(name) for name in self.variables}

    def learn(self, found: Mapping[int, Site], reads: ValuesRead, outputs: Mapping[Keys, int | None]) -> None:
        """From one survey."""
        special, guesses = dict(self.knowledge.sites), dict(self.knowledge.guesses)
        for site, new in found.items():
            if (old := special.pop(site, None)) and old.powers == new.powers and old.units != new.units:
                new = new._replace(units=None)
            # What depends on the data may have looked regular this time.
            if old and (old.ragged or old.irregular) and not new.looped:
                grows = old.grows if new.grows is None else new.grows
                new = new._replace(grows=grows, ragged=old.ragged, irregular=old.irregular)
            if new != Site():
                special[site] = new
        for site, values in reads.items():
            is_guessed = site not in self.varying and all(type(each) is bool for each in values)
            if is_guessed and len({guesses.setdefault(site, values[0]), *values}) > 1:
                self.varying.add(site)
                del guesses[site]
        self.knowledge = Knowledge(special, guesses, {**self.knowledge.outputs, **outputs})

    def varies(self, site: int) -> None:
        self.varying.add(site)
        guesses = {each: way for each, way in self.knowledge.guesses.items() if each != site}
        self.knowledge = self.knowledge._replace(guesses=guesses)

    def refuse_what_is_new(self, shares: Sequence[Computed], *, trains: bool) -> None:
        own = shares[0]
        assert own.joins
        for answer in (share.answer for share in shares):
            if not self.seen.issuperset(answer.path):
                new = [site for site in answer.path if site not in self.seen]
                raise NewPath(new, {site for site in new if answer.path[site][2]})
            if not self.drawn.issuperset(answer.drawn) and (answer is not own.answer or len(shares) == 1):
                raise New("a share draws from a generator that the whole batch does not use")
            for name in answer.changes.keys() - self.changes:
                raise New(*side_effect(name).args)
        for keys in own.joins.unforeseen:
            raise New(f"{name_of(keys)} is not there for every size of batch", "Return the same for any samples.")
        for name in own.variables:
            raise New(f"only some of its shares read the environment variable {name}", "Pass its value in.")
        if trains and not self.coupled and (own.tracer.runs_in_backward or own.tracer.exchanges_gradients):
            raise New("its backward depends on the size of the batch")
        self._refuse_a_first_change(own.answer.path)

    def _refuse_a_first_change(self, path: Mapping[int, tuple[int, float, bool]]) -> None:
        """`beta / len(x)` looks like a constant while beta is 0, and equal shares agree on it afterwards too."""
        marks = self._marks
        moved = [site for site, mark in path.items() if marks.setdefault(site, mark) != mark]
        new = {(site, at) for site in moved for at in (0, 1) if marks[site][at] != path[site][at]} - self._changing
        if new and not self.just_checked:
            raise FirstChange(f"{sites.line_of(min(new)[0])} is given other numbers than when it was checked")
        self._changing |= new
        self.just_checked = False


class FirstChange(New):
    """Most often harmless, so the call is made again in the same shares."""


class NewPath(New):
    def __init__(self, new: Sequence[int], of_the_batch: set[int]) -> None:
        super().__init__(
            f"a share takes a path that the whole batch does not, at {sites.line_of(min(of_the_batch or new))}",
            "Do not branch on the size of the batch, or on what Python reads of its samples.",
        )
        self.sites, self.of_the_batch = new, of_the_batch
        """Those that the whole batch does not reach, and that have none of its samples, fill some package's cache."""
