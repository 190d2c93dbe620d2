"""The words of `paramserver estimate`. A live run gives the same advice."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from paramserver.core import outlook, parts
from paramserver.core.forecast import Network
from paramserver.core.outlook import HELPS, LARGER, Change, Step, Use
from paramserver.core.parts import WHOLE, Part
from paramserver.monitor.formatting import columns, duration, listed, size

_PAYLOAD = 0.94 / 8
"""Bytes that arrive, for each bit of a link's rate."""

USUAL = "1 Gbit"
LINKS = {"Wi-Fi": (125e6 * _PAYLOAD, 4e-3), USUAL: (1e9 * _PAYLOAD, 3e-4), "10 Gbit": (10e9 * _PAYLOAD, 1e-4)}
"""Bytes a second, and the seconds of a round trip."""

MORE_MACHINES = (1, 3, 7)

_CHANGES = {
    "batch": f"a batch {LARGER} times as large",
    "accumulation": f"accumulating gradients over {LARGER} times as many batches before each step",
    "compression": "`--compress auto`, which is not exact",
    "loader": "more loader processes (the DataLoader's num_workers), so that no step waits for its data",
}


class Described(NamedTuple):
    name: str
    use: Use
    name_of: Callable[[Part], str]
    doubt: str | None
    """Why the whole cannot be cut."""


def advice(change: Change | None, *, helps: bool) -> str:
    if change:
        return f"What would help most is {_CHANGES[change.kind]}: about {change.gain:.1f} times one machine."
    if helps:
        return "No change to the batch, the loader or the options would add much to that."
    return (
        f"A batch or accumulation {outlook.LARGER} times as large, `--compress auto` or more loader processes would "
        "not be enough to change that. If you have a faster machine, run the script there."
    )


def networks(like: Network) -> dict[tuple[str, int], Network]:
    return {
        (link, more): like._replace(workers=more, rate=rate, round_trip=round_trip)
        for link, (rate, round_trip) in LINKS.items()
        for more in MORE_MACHINES
    }


def gains(step: Step, like: Network) -> dict[tuple[str, int], float]:
    return {key: outlook.gain(step, network) for key, network in networks(like).items()}


def text(step: Step, described: Sequence[Described], like: Network, *, unit: str) -> str:
    """`unit` is what the script repeats: a step, or a call."""
    usual, found = networks(like)[USUAL, 1], gains(step, like)
    inside = step.seconds - step.rest - step.loading
    lines = [
        f"A {unit} takes {duration(step.seconds)} on this machine: {duration(inside)} in parallel calls, "
        f"{duration(step.loading)} before those, as in loading data, and {duration(step.rest)} in the rest.",
        *(_what_is_spread(each, [usual, networks(like)["10 Gbit", 1]]) for each in described),
        "",
        "Times as fast as this machine alone, with more machines like it:",
    ]
    rows = [[link, *(_cell(found[link, more]) for more in MORE_MACHINES)] for link in LINKS]
    lines += [f"  {row}" for row in columns([["", *(f"{more} more" for more in MORE_MACHINES)], *rows], range(1, 4))]
    helps = found[USUAL, 1] >= HELPS
    answer = f"Yes: a second machine on {USUAL} should make it about {found[USUAL, 1]:.1f} times as fast."
    answer = answer if helps else f"No: a second machine on {USUAL} would gain little or nothing."
    return "\n".join([*lines, "", answer, advice(outlook.best_change(step, usual), helps=helps)])


def _cell(gain: float) -> str:
    return f"{gain:.2f}" if gain >= HELPS else "no"


def _what_is_spread(target: Described, networks: Sequence[Network]) -> str:
    use, name = target.use, target.name
    whole = f"As a whole it cannot be cut, because {target.doubt.rstrip('.')}." if target.doubt else ""
    choice, network = next(((c, each) for each in networks if (c := use.choice(each)).parts), (None, None))
    works = list(parts.candidates(use.profile, choice.parts if choice else [WHOLE]))
    each_call = sum(times * (work.inputs + work.outputs + work.gradients) for _, work, times in works)
    trained, held = (sum(getattr(work, field) for _, work, _ in works) for field in ("trained", "held"))
    travels = f"A worker would get {size(held)} once"
    travels += f", then {size(trained)} of weights for each step, and send as much back." if trained else "."
    travels += f" A whole batch's inputs and outputs, with any gradients, come to {size(each_call)}."
    if not choice:
        return f"{name} would stay on the server. {whole or travels}"
    how = f"would be spread whole, by cutting its batch of {use.profile.work.samples:,} into shares"
    if choice.parts != (WHOLE,):
        named = listed([target.name_of(each) for each in choice.parts])
        how = f"would be spread in part: {named}, with {choice.seconds / use.profile.seconds:.0%} of its time"
    elif target.doubt:
        how = "would be spread by giving the machines whole calls in turn"
    return f"{name} {how}{'' if network is networks[0] else ', but only on 10 Gbit'}. {travels} {whole}".rstrip()
