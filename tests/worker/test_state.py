"""A worker's decisions, with events alone."""

import pytest

from paramserver.protocol import messages as m
from paramserver.protocol.errors import ServerStopped
from paramserver.worker.loops.place import Event, WorkerState

FIRST, SECOND = (0, 0, 0), (0, 1, 0)


def told(state, *events):
    return [instruction.name for event in events for instruction in state.handle(event)]


def opened(position):
    return m.LoopOpened(position, m.Source("steps"), [], [], 0)


def leased(**fields):
    state = WorkerState()
    assert told(state, opened(FIRST), Event.TURN_WANTED) == ["ENTER_LOOP"]
    assert told(state, m.Compute(5, FIRST, 3, **fields), Event.TURN_WANTED) == ["WAIT"]
    return state


def computing():
    state = leased()
    assert told(state, Event.WEIGHTS_ARRIVED, Event.TURN_WANTED, Event.TURN_WANTED) == ["LOAD", "BEGIN", "GIVE_TURN"]
    return state


def test_a_lease_is_computed_once_its_weights_are_here_and_pushed_once():
    state = computing()
    assert told(state, Event.COMPUTED, Event.TURN_WANTED) == ["PUSH", "WAIT"]
    assert state.version == 3


def test_a_lease_that_is_cancelled_before_it_begins_is_loaded_and_never_computed():
    assert told(leased(), m.Cancel(5), Event.WEIGHTS_ARRIVED, Event.TURN_WANTED) == ["LOAD", "HAND_BACK"]


def test_a_lease_that_its_loop_has_outrun_is_loaded_and_handed_back():
    state = leased()
    assert told(state, m.LoopClosed(FIRST, 4, {}), Event.TURN_WANTED) == ["EXIT_LOOP"]
    assert told(state, Event.WEIGHTS_ARRIVED, Event.LOOP_WANTED) == ["LOAD", "HAND_BACK"]
    assert told(state, opened(SECOND), Event.TURN_WANTED, Event.TURN_WANTED) == ["ENTER_LOOP", "WAIT"]


@pytest.mark.parametrize("event", [m.Cancel(5), m.Welcome(0, 0, "sync", 15, False), m.Goodbye()])
def test_work_that_is_no_longer_wanted_is_not_pushed(event):
    assert told(computing(), event, Event.COMPUTED) == told(computing(), event, Event.TURN_WANTED) == ["HAND_BACK"]


def test_cancelling_an_earlier_lease_changes_nothing():
    assert told(computing(), m.Cancel(4), Event.COMPUTED) == ["PUSH"]


def test_a_suspect_share_waits_until_its_start_is_on_record():
    state = leased(suspect=True)
    assert told(state, Event.WEIGHTS_ARRIVED, Event.TURN_WANTED, Event.TURN_WANTED) == ["LOAD", "BEGIN", "WAIT"]
    assert told(state, m.Started(5), Event.TURN_WANTED) == ["GIVE_TURN"]


def test_a_new_connection_enters_the_loop_again():
    state = leased()
    events = m.Welcome(0, 0, "sync", 15, False), opened(FIRST), *[Event.TURN_WANTED] * 3
    assert told(state, *events) == ["EXIT_LOOP", "ENTER_LOOP", "WAIT"]


def test_the_servers_error_ends_the_worker():
    state = leased()
    assert told(state, m.Goodbye("NaN"), Event.TURN_WANTED) == ["STOP"]
    assert isinstance(state.over, ServerStopped)
