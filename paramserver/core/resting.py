"""Which workers a round goes without, because it would end sooner so, and when each is tried again.

A trial is the smallest share, and the others take it over as soon as it holds them up. So trying costs little.
"""

from paramserver.core import speed
from paramserver.core.events import LeftOut
from paramserver.core.roster import Member
from paramserver.core.sharing import measurements_needed, rest_seconds

TRIES = 3
"""Of one trial. The first ones also bring the worker's weights up to date."""

NOISE = 0.05
"""Seconds of a step that a busy machine's scheduling can account for."""

TRIAL = 1.25
"""Steps that a trial may take."""


def choose(present: list[Member], samples: int, now: float) -> tuple[list[Member], list[LeftOut]]:
    """The workers for a round of `samples`, and news of those that are left out for the first time."""
    for member in present:
        if member.left_out_until is not None and now >= member.left_out_until:
            member.left_out_until, member.on_trial, member.missed, member.speed = None, True, 0, speed.Speed()
    notices = []
    timed = [member for member in present if member.left_out_until is None and member.speed.measurements]
    while len(timed) > 1:
        failed = [member for member in timed if member.on_trial and member.missed >= TRIES]
        worst = max(failed or timed, key=lambda member: member.speed.seconds(speed.SMALLEST_SHARE))
        timed.remove(worst)
        without = speed.finish_time(samples, [member.speed for member in timed])
        loss = worst.speed.seconds(speed.SMALLEST_SHARE) - without
        judged = worst.on_trial or worst.speed.measurements >= measurements_needed(loss, without)
        # A link's cost is sure against having none. Any other difference must stand out from the noise.
        sure = worst.speed.transfer > without / 2 and not all(member.remote for member in timed)
        if not (failed or (judged and loss > (speed.JITTER if sure else without / 2 + NOISE))):
            break
        # The first time may have been a hiccup.
        trial_costs = (TRIAL - 1) * without if worst.was_left_out else 0.0
        worst.left_out_until = now + rest_seconds(trial_costs)
        if not worst.was_left_out:
            notices.append(LeftOut(worst.id, worst.speed.per_sample, worst.speed.transfer, without))
        worst.was_left_out = True
    chosen = [member for member in present if member.left_out_until is None] or present
    if all(member.on_trial for member in chosen):
        for member in chosen:
            member.on_trial = False
    return chosen, notices


def trial_allowance(members: list[Member], samples: int) -> float | None:
    """The seconds that a trial may take among these workers."""
    others = [member.speed for member in members if member.speed.measurements and not member.on_trial]
    return TRIAL * speed.finish_time(samples, others) + 5 * speed.JITTER if others else None
