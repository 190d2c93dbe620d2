"""Stalls and progress, on a clock of the test's own."""

from paramserver.monitor.pace import EpochLoops, Pace


def test_a_run_is_stalled_by_its_own_measure():
    pace = Pace()
    pace.restart(100)
    assert pace.overdue(129) is None and pace.overdue(131) == 31
    pace.advanced(101)
    assert pace.overdue(110) is None and pace.overdue(112) == 11
    pace.advanced(161)
    assert pace.overdue(300) is None and pace.overdue(361) == 200
    pace.restart(1000)
    assert pace.overdue(1001) is None
    assert Pace(steps_per_update=50).overdue(100) is None


def test_progress_never_falls_with_several_loops_in_an_epoch():
    loops, latest, done = EpochLoops(), (0, None), []
    for epoch in range(3):
        for steps in (2, 6):
            loops.opened(epoch, *latest)
            done += [epoch + loops.part(step, steps)[0] for step in range(steps + 1)]
            latest = steps, steps
    assert done == sorted(done) and done[-1] == 3
    assert done[10:20] == [1 + step / 8 for step in (0, 1, 2, 2, 3, 4, 5, 6, 7, 8)]
