"""Which parts are chosen, from made-up profiles, and what is forecast and advised for them."""

import pytest

from paramserver.core import forecast, outlook, parts, selection
from paramserver.core.forecast import CallCost, Network
from paramserver.core.outlook import Step, Use
from paramserver.core.parts import WHOLE, Findings, Part, Profile
from paramserver.core.selection import Selection

GBIT, SLOW, QUICK = (Network(1, rate) for rate in (117e6, 14e6, 11e9))


def layer(path, seconds, megabytes, *, samples=32, passing=1e5, **how):
    weights = megabytes * 1e6
    sizes = {"held": weights, "trained": weights, "compressed": weights / 100, "inputs": passing, "outputs": passing}
    return Profile(path, CallCost(samples, seconds / 3, 2 * seconds / 3, gradients=2 * passing, **sizes), **how)


def holding(path, *children, **how):
    seconds, weights = sum(each.seconds for each in children), sum(each.work.trained for each in children)
    return layer(path, seconds, weights / 1e6, samples=children[0].work.samples, children=list(children), **how)


def with_a_table():
    return holding("", layer("table", 0.01, 60), holding("body", layer("body.a", 0.5, 1), layer("body.b", 0.5, 1)))


def chosen(profile, network=GBIT, calls=1, **findings):
    return parts.choose(profile, Findings(**findings), network, calls).parts


def test_a_layer_with_many_weights_and_little_compute_stays_unless_they_seldom_travel():
    assert chosen(with_a_table()) == (Part("body"),)
    assert chosen(with_a_table(), calls=512) == (WHOLE,)


def test_a_row_is_cut_where_little_passes_and_before_its_wide_head():
    row = [layer("0", 0.4, 0.1), layer("1", 0.4, 0.1, passing=4e7), layer("2", 0.01, 0), layer("3", 0.02, 100)]
    row[0].work = row[0].work._replace(outputs=4e7, gradients=4e7)
    row[1].work = row[1].work._replace(outputs=4e6, gradients=4.4e7)
    row[2].work = row[2].work._replace(inputs=4e6, gradients=4.1e6)
    assert chosen(holding("", *row, in_a_row=True)) == (Part("", range(3)),)
    assert chosen(holding("", *row)) == ()


def test_what_was_refused_or_is_barred_is_not_chosen_but_its_inside_may_be():
    profile = with_a_table()
    assert chosen(profile, refused={WHOLE, Part("body")}) == (Part("body.a"), Part("body.b"))
    profile.children[1].barred = profile.children[1].children[0].barred = True
    assert chosen(profile, refused={WHOLE}) == (Part("body.b"),)


def test_a_batch_of_one_gains_only_by_turns_under_accumulation():
    profile = layer("", 1.0, 1, samples=1)
    assert chosen(profile, dealt=True) == chosen(profile, calls=8) == ()
    assert chosen(profile, calls=8, dealt=True) == (WHOLE,)


@pytest.mark.parametrize("megabytes", [0.1, 10, 100])
def test_a_forecast_never_beats_the_limit_and_a_quicker_link_never_hurts(megabytes):
    work = layer("", 1.0, megabytes).work
    for workers in (1, 3, 7):
        times = [forecast.cut_seconds(work, each._replace(workers=workers)) for each in (SLOW, GBIT, QUICK)]
        assert times == sorted(times, reverse=True) and times[-1] > work.alone / (1 + workers)


def test_a_machine_on_which_a_share_takes_as_long_as_the_batch_gains_nothing():
    work = layer("", 1.0, 1).work
    assert forecast.cut_seconds(work.fitted(0.52, (1 / 8, 0.16)), GBIT) < 0.62
    assert forecast.cut_seconds(work.fitted(1.0, (1 / 8, 1.0)), GBIT) > 1


@pytest.mark.parametrize(
    ("profile", "loading", "network", "kind"),
    [
        (layer("", 1.0, 30), 0.0, SLOW, "compression"),
        (layer("", 0.2, 1), 2.0, GBIT, "loader"),
        (layer("", 0.012, 0.01, passing=100), 0.0, GBIT, "batch"),
        (layer("", 0.001, 0.01, passing=1e6), 0.0, GBIT, None),
    ],
)
def test_the_advice_is_the_change_that_would_gain_most(profile, loading, network, kind):
    step = Step([Use(profile, Findings(), 1)], 0.0, loading)
    assert outlook.gain(step, network) < outlook.HELPS
    change = outlook.best_change(step, network)
    assert (change and change.kind) == kind and (not change or change.gain >= outlook.HELPS)


def profiled(profile, *, steps=True, **how):
    made = Selection(**{"even": False, "asked_for": True} | how)
    for _ in range(selection.FEWEST_PROFILES):
        assert made.next_call(GBIT) == ((WHOLE,) if how.get("asked_for", True) else ())
        made.profiled(profile)
    made.stepped(1) if steps else None
    return made


def test_the_choice_waits_to_see_how_many_calls_accumulate():
    made = profiled(with_a_table(), steps=False)
    assert {made.next_call(GBIT) for _ in range(6)} == {(WHOLE,)}
    made.stepped(512)
    assert made.next_call(GBIT) == (WHOLE,)
    made = profiled(with_a_table(), steps=False)
    assert [made.next_call(GBIT) for _ in range(selection.STANDS_FOR)][-1] == (Part("body"),)


def test_one_doubt_changes_nothing_and_a_second_moves_on():
    made = profiled(with_a_table())
    for _ in range(2):
        assert made.next_call(GBIT) == (Part("body"),)
        made.doubted(Part("body"), "it sets itself up")
        made.was_cut(Part("body"))
    made.doubted(Part("body"), "it mixes"), made.doubted(Part("body"), "it mixes")
    assert made.next_call(GBIT) == (Part("body.a"), Part("body.b"))
    made.doubted(Part("body.a"), "it mixes")
    assert made.next_call(GBIT) == (Part("body.b"),)


def test_the_choice_follows_the_link_but_not_its_jitter():
    made = profiled(holding("", layer("a", 0.6, 1), layer("b", 0.4, 12)))
    assert {made.next_call(GBIT._replace(rate=rate)) for rate in [100e6, 130e6] * 40} == {(WHOLE,)}
    assert [made.next_call(SLOW) for _ in range(selection.STANDS_FOR)][-1] == (Part("a"),)


def test_a_tiny_module_is_tried_only_if_the_script_asked_for_it():
    tiny = layer("", 1e-4, 0.001)
    assert profiled(tiny).next_call(GBIT) == (WHOLE,) and profiled(tiny, asked_for=False).next_call(GBIT) == ()


def test_even_shares_take_the_whole_until_it_is_refused_whatever_the_times():
    made = profiled(with_a_table(), even=True)
    assert made.next_call(SLOW) == (WHOLE,)
    made.doubted(WHOLE, "it mixes"), made.doubted(WHOLE, "it mixes")
    assert made.next_call(SLOW) == made.next_call(QUICK) == (Part("table"),)
