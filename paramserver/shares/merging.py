"""Makes sure that the shares did the same, and leaves the target as one process would have."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from paramserver.shares import randomness
from paramserver.shares.answers import PieceResult
from paramserver.shares.compute import Computed, Machine
from paramserver.shares.doubt import Doubt, New, side_effect
from paramserver.shares.following import sites
from paramserver.shares.joins import OUTPUTS
from paramserver.shares.tolerance import sketches_agree

SAME_PATH = (
    "Python may work on the share's own samples there, or read something that differs between machines, such as a "
    "file. Compute that with torch, or pass it in."
)


def differing_sites(one: PieceResult, other: PieceResult, tolerance: float) -> list[int]:
    if one.path == other.path:
        return []
    return [
        site
        for site in one.path | other.path
        if not (a := one.path.get(site))
        or not (b := other.path.get(site))
        or a[0] != b[0]
        or not math.isclose(a[1], b[1], rel_tol=tolerance)
    ]


def refuse_disagreement(shares: Sequence[Computed], excused: Collection[int], tolerance: float) -> None:
    """`excused` has the sites at which a worker's code or device is known to differ, harmlessly."""
    first = shares[0].answer
    for other in (share.answer for share in shares[1:]):
        for site in (site for site in differing_sites(first, other, tolerance) if site not in excused):
            where = "in what they return" if site == OUTPUTS else f"at {sites.line_of(site)}"
            raise Doubt(f"its shares differ {where}", SAME_PATH)
        for name in {*first.buffers} ^ {*other.buffers}:
            raise Doubt(f"only some of its shares change the buffer {name}", SAME_PATH)
    refuse_unequal_changes(shares, tolerance)


def refuse_unequal_changes(shares: Sequence[Computed], tolerance: float) -> None:
    """Of anything but buffers."""
    for name in dict.fromkeys(name for share in shares for name in share.answer.changes):
        first, *others = digests = [share.answer.changes.get(name) for share in shares]
        if first is None or None in digests:
            raise _unequal_change(name)
        for other in filter(None, others):
            pairs = zip(other.sketches, first.sketches, strict=False)
            if other.text != first.text or not all(sketches_agree(*pair, tolerance) for pair in pairs):
                raise _unequal_change(name)


def _unequal_change(name: str) -> Doubt:
    """A cached mask differs between shares if sequences were cut in place of the batch."""
    doubt = side_effect(name)
    return Doubt(doubt.cause, f"{doubt.remedy} If it should be the same for any samples, check `dim`.")


class WrongGuess(New):
    site = 0


def refuse_wrong_guesses(own: Computed, reduced: Sequence[Tensor]) -> None:
    assert own.joins
    for site, place, taken in own.joins.claims:
        if bool(reduced[place]) != taken:
            wrong = WrongGuess(f"{sites.line_of(site)} went another way than before")
            wrong.site = site
            raise wrong


def commit(machine: Machine, own: Computed, reduced: Sequence[Tensor], *, drew_for_good: bool) -> None:
    """Leave the target as the server's share left it, but with the whole batch's value in each buffer."""
    assert own.joins
    if not drew_for_good:
        randomness.set_states(machine.generators, own.generators)
    if not (own.after.saved or own.after.snapshot):
        return
    before = machine.buffers() if own.joins.buffers else {}
    own.after.restore()
    for name, place in own.joins.buffers.items():
        (holder, key), value = machine.state.buffers[name], reduced[place].detach()
        if holder[key] is not before[name]:
            holder[key] = value.clone()
        else:
            with torch.inference_mode(holder[key].is_inference()):
                holder[key].data.copy_(value)
    machine.wrote_buffers()
