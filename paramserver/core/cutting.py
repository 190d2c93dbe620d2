"""Whether a loop's batches may be cut, judged from what each share says of its loss.

An update is the mean of the shares' gradients by `weight`. That is the batch's gradient if every entry that the loss
sums over the batch counts for the same in it. So in each share, an entry's factor in the loss times the share's weight
must be one and the same number. Shares of one size cannot show that for a sum, which looks like a mean there.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_PLAIN = "the plain loop, with paramserver.parallel(model) in place of join()"


class Term(NamedTuple):
    """One reduction over the batch that went into a gradient."""

    where: str
    factor: float
    rounding: float
    is_mean: bool
    """It was divided by a count of its own, and by no number that could be the share's size."""
    is_constant: bool = False
    """It is no reduction but a value that all shares must have alike, such as a penalty on the weights."""


class TurnLoss(NamedTuple):
    samples: int
    weight: float
    terms: Sequence[Term]
    mixes: str | None
    """Why no weight would make it add up."""


def objection(turns: Sequence[TurnLoss]) -> str | None:
    """Completes "..., because". None if nothing shows that these shares of one batch do not add up."""
    for turn in (turn for turn in turns if turn.mixes):
        return f"{turn.mixes}. Keep {_PLAIN}"
    counted = [turn for turn in turns if turn.weight]
    for turn in counted[1:]:
        for place in range(max(len(turn.terms), len(counted[0].terms))):
            both = [(each.terms[place], each.weight) for each in (counted[0], turn) if place < len(each.terms)]
            products, first = [term.factor * (term.is_constant or weight) for term, weight in both], both[0][0]
            if len(both) == 2 and math.isclose(*products, rel_tol=first.rounding):
                continue
            if first.is_constant:
                return f"{first.where} is given a value that depends on the share, such as its size. Keep {_PLAIN}"
            return (
                f"{first.where} does not give a mean over what the share's weight counts. Make the loss a mean, and "
                f"pass its denominator as run.step(loss, weight=...). Or keep {_PLAIN}"
            )
    return None


@dataclass
class Cutting:
    """What the rounds of one loop of the script have shown, over all its epochs."""

    whole_because: str | None = None
    exchanges: bool = False
    """Its shares need each other, so none can be computed again without the rest."""
    uneven: bool = False
    """The next shares must differ in size."""
    _proven: set[str] = field(default_factory=set)

    def accepts(self, turns: Sequence[TurnLoss], *, can_be_uneven: bool) -> bool:
        """A round's shares. If not, the batch has to be computed whole."""
        if reason := objection(turns):
            self.whole_because = reason
            return False
        counted = [turn for turn in turns if turn.weight]
        # Through an exchange, a share that counts for nothing would still have a gradient.
        if self.exchanges and len(counted) < len(turns):
            return False
        # A term that counts for nothing yet, as in a warm-up, shows nothing.
        doubtful = {term.where for turn in counted for term in turn.terms if term.factor and not term.is_mean}
        if len({turn.samples for turn in counted}) > 1:
            self._proven |= doubtful
        self.uneven = can_be_uneven and not doubtful <= self._proven
        return not self.uneven
