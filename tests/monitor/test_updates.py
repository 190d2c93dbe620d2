"""What counts as an update in a `parallel` script, whose loop is its own."""

import json
import time
from types import SimpleNamespace

import pytest
import torch

import paramserver
from paramserver.core.modes import MODES
from paramserver.monitor import pace, progress, record, states
from paramserver.monitor.reporter import Reporter
from paramserver.monitor.status import Monitor
from paramserver.monitor.status_command import describe
from paramserver.parallel import accounting
from paramserver.protocol.tensors.average import Totals
from paramserver.server.compression import Compression
from paramserver.server.peer import Peer
from paramserver.server.trace import Trace
from paramserver.settings import Settings


class Script:
    """The monitor of a server with no workers, on a clock that only the test moves."""

    def __init__(self, folder, monkeypatch):
        self.now, self._folder = 0.0, folder
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        self.monitor = Monitor(SimpleNamespace(totals=Totals()), MODES["sync"], Compression("none", local=False), 1)
        self.reporter = Reporter(self.monitor, folder, 0, Settings(page=False))
        self.trace = Trace()
        self.accounting = accounting.Accounting(self, lambda optimizer: None)
        self.reporter.start()

    def call(self, samples=8, seconds=1, training=True, why="there was no worker", spread=0, **how):
        self.accounting.calling()
        self.now += seconds
        self.accounting.called(
            "Net", samples, training=training, whole_because=None if spread else why, spread=spread, **how
        )

    def end(self):
        if open_one := vars(self).pop("accounting", None):
            open_one.close()
            self.reporter.close(None)

    def lines(self, key):
        self.end()
        return [json.loads(line)[key] for line in (self._folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def script(tmp_path, monkeypatch):
    script = Script(tmp_path, monkeypatch)
    yield script
    script.end()


def optimizer(kind=torch.optim.SGD):
    return kind([torch.zeros(1, requires_grad=True)], lr=0.1)


def test_accumulated_calls_are_one_update_and_evaluation_is_none(script):
    sgd = optimizer()
    for step in range(3):
        for _ in range(4):
            script.call()
        sgd.step()
        paramserver.log(loss=step)
        script.call(100, training=False)
    assert script.lines("samples") == [32] * 3 and script.lines("loss") == [0, 1, 2]


def test_the_logged_loss_is_compared_by_its_recent_mean(script, tmp_path):
    sgd = optimizer()
    for step in range(1, 21):
        script.call(), sgd.step()
        paramserver.log(rate=step, loss=step)
    script.end()
    assert list(record.read(tmp_path).results.items()) == [("loss", 19), ("rate", 20)]


def test_a_batchs_accuracy_is_compared_by_its_recent_mean_and_a_rare_figure_by_its_latest(script, tmp_path):
    sgd = optimizer()
    for step in range(1, 111):
        script.call(), sgd.step()
        paramserver.log(accuracy=step % 2, **({"val": step % 20} if step % 10 == 0 else {}))
    script.end()
    assert record.read(tmp_path).results == {"accuracy": 0.5, "val": 10}


def test_the_gain_is_of_whole_steps_and_only_once_they_were_timed_both_ways(script):
    sgd = optimizer()

    def gain_after(steps, seconds, *, samples=8, spread=4, **how):
        for _ in range(steps):
            script.now += 2
            script.call(samples, seconds, spread=spread, **how), sgd.step()
        return script.reporter.status()["parallel"]["speedup"]

    gain_after(4, 9, spread=0, loading=True)
    assert gain_after(5, 2) is None
    gain_after(1, 60, spread=0), gain_after(3, 4, spread=0)
    assert gain_after(40, 2) == (2 + 4) / (2 + 2)
    script.call(1000, 500, training=False, spread=500)
    assert gain_after(2, 2) == 1.5
    assert gain_after(40, 1, samples=16) is None


def test_each_workers_step_is_split_and_one_that_left_has_no_share(script):
    monitor, sgd = script.monitor, optimizer()
    near, far = (Peer(b"", number, "", b"", "", "", SimpleNamespace(shares_memory=False), 0, 0) for number in (0, 1))
    monitor.joined(near), monitor.joined(far)
    for _ in range(3):
        granted_at = script.now
        for peer, later, busy, held in ((near, 5, 2, 2), (far, 3, 4, 0)):
            script.call(seconds=later)
            monitor.answered(peer.id, granted_at, busy, held), monitor.accepted(peer.id, 4, busy, 0, 0, granted_at)
        script.now += 2
        sgd.step()
    monitor.preparing["attic\x1b"] = "installing peft 0.17.1"
    status = script.reporter.status()
    assert [worker["step_seconds"] for worker in status["workers"]] == [
        {"computing": 2, "link": 1, "waiting": 7},
        {"computing": 4, "link": 4, "waiting": 2},
    ]
    assert status["preparing"] == [{"name": r"attic\x1b", "doing": "installing peft 0.17.1"}]
    far.gone = True
    status = script.reporter.status()
    assert (status["workers"][0]["share"], status["departed"][0]["share"]) == (4, 0)


def test_waiting_for_workers_is_no_part_of_the_runs_time(script, tmp_path, monkeypatch):
    began, sgd = time.time(), optimizer()
    monkeypatch.setattr(time, "time", lambda: began + script.now)
    for _ in range(150):
        script.monitor.state = "waiting"
        script.now += 84
        script.call(seconds=2), sgd.step()
    times, written = script.lines("time"), record.read(tmp_path)
    setup = written.elapsed(began)
    assert [written.elapsed(times[step]) - setup for step in (99, 149)] == pytest.approx([200, 300], abs=0.5)
    assert len(written.starts[-1].waits) <= 100


def test_the_change_that_would_help_most_is_the_longest_targets(script):
    script.accounting.spreading = {name: accounting.Spreading([], 1.0, f"change {name}") for name in ("Net", "aux")}
    script.call(seconds=2)
    script.accounting.calling()
    script.accounting.called("aux", 8, training=True, whole_because=None)
    assert script.reporter.status()["best_change"] == "change Net"


def test_optimizers_that_step_together_make_one_update_and_those_that_alternate_two(script):
    first, second = optimizer(), optimizer()
    script.call(1), first.step(), second.step()
    script.call(2), first.step(), script.call(3), second.step()
    for _ in range(2):
        second.step(), first.step()
    assert script.lines("samples") == [1, 2, 3, 0, 0]


def test_a_step_inside_a_step_or_around_a_closure_counts_once(script):
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optimizer()
    subclass = optimizer(Subclass)
    for _ in range(3):
        subclass.step(lambda: (script.call(), script.call()))
    assert script.reporter.status()["step_seconds"] == {"computing": 2, "loading": 0, "server": 0, "network": 0}
    assert script.lines("samples") == [16] * 3


def test_with_no_optimizer_each_call_with_gradients_is_an_update(script, monkeypatch):
    held = optimizer()
    assert accounting.any_optimizer(), held
    monkeypatch.setattr(accounting.gc, "get_objects", list)
    for samples in (1, 2, 3, 4):
        script.call(samples)
        paramserver.log(loss=samples)
    assert script.lines("version") == [0, 1, 2, 3, 4]
    assert script.lines("samples") == [0, 1, 2, 3, 4] and script.lines("loss") == [1, 2, 3, 4, None]


def test_a_steps_time_is_split_as_the_server_spends_it(script):
    class Slow(torch.optim.Optimizer):
        def step(self):
            script.now += 4

    slow = Slow([torch.zeros(1)], {})
    for _ in range(3):
        script.now += 1
        script.call(20, seconds=2)
        with script.monitor.awaiting_workers():
            script.now += 3
        slow.step()
    status = script.reporter.status()
    assert status["step_seconds"] == {"loading": 1, "computing": 2, "network": 3, "server": 4}
    assert progress.facts(status, 0) == ["update 3", "2.0 samples/s", "0 workers"]


def test_status_says_as_the_page_does_that_a_run_has_diverged(script):
    script.call(training=False)
    status = script.reporter.status()
    assert states.of_status(status | {"logged": {"loss": 1.0}}).name == "training"
    for change in ({"logged": {"loss": float("nan")}}, {"parallel": status["parallel"] | {"nan_weights": True}}):
        assert describe(status | change)[0].startswith("Diverged: parallel")


def test_a_script_that_does_other_things_is_not_stalled_and_a_call_that_hangs_is(script):
    def state():
        return states.of_status(script.reporter.status())

    assert "no parallel call yet" in state().reason
    script.call(training=False), script.call(training=False)
    assert state().name == "training"
    assert progress.facts(script.reporter.status(), 0)[:2] == ["2 calls", "8.0 samples/s"]
    script.now += pace.STALLED_AFTER
    assert state().name == "script" and script.reporter.status()["samples_per_second"] is None
    with script.monitor.awaiting_workers():
        assert state().name == "stalled"
    script.accounting.calling()
    assert state().name == "training"
    script.now += 100
    assert state().name == "stalled"


def test_reasons_that_never_repeat_do_not_grow_the_status(script):
    for number in range(100):
        script.call(why=f"it raised {number}")
    [target] = script.reporter.status()["parallel"]["targets"]
    assert len(target["whole"]) < 20 and sum(target["whole"].values()) == 100
