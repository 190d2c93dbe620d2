import json

import pytest

from paramserver.protocol.messages import Span
from paramserver.server import trace as traces
from paramserver.server.trace import Trace
from tests.cases import Momentum


class Worker:
    id = 0

    def __str__(self):
        return 'worker "a"'


def spans_in(path, ending=""):
    return [each for each in json.loads(path.read_text() + ending) if each["ph"] == "X"]


@pytest.fixture
def trace(tmp_path):
    trace = Trace()
    trace.open(tmp_path)
    yield trace
    trace.close()


def test_a_workers_clock_is_set_by_its_quickest_lease(trace, tmp_path):
    worker, ahead = Worker(), 5000.0
    trace.add("start", 100.0, 100.0)
    trace.add_worker(worker, [Span("lease", ahead + 100.01, 1.0), Span("first", ahead + 100.5, 0.1)], 100.0, 101.02)
    # This answer was two seconds on its way.
    trace.add_worker(worker, [Span("lease", ahead + 102.01, 1.0), Span("second", ahead + 102.5, 0.1)], 102.0, 105.01)
    trace.close()
    at = {each["name"]: each["ts"] / 1e6 for each in spans_in(tmp_path / "trace.json")}
    assert [at["first"] - at["start"], at["second"] - at["start"]] == pytest.approx([0.5, 2.5], abs=1e-5)


def test_an_earlier_trace_is_kept_and_one_that_was_never_closed_lacks_only_its_bracket(trace, tmp_path):
    trace.add("first", 1.0, 2.0)
    trace.flush()
    later = Trace()
    later.open(tmp_path)
    later.close()
    assert [each["name"] for each in spans_in(tmp_path / "trace.json", "]")] == ["first"]
    assert spans_in(tmp_path / "trace-2.json") == []


def test_messages_that_travel_at_once_get_a_row_each(trace, tmp_path):
    worker = Worker()
    for began, ended in [(1.0, 3.0), (2.0, 4.0), (3.5, 5.0)]:
        trace.add("lease travels", began, ended, "link", worker)
    trace.close()
    first, second, third = (each["tid"] for each in spans_in(tmp_path / "trace.json"))
    assert first == third != second


def test_it_ends_at_its_limit(trace, tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "MOST_EVENTS", 10)
    for _ in range(20):
        trace.add("step", 1.0, 2.0)
        trace.flush()
    trace.close()
    assert len(json.loads((tmp_path / "trace.json").read_text())) == 10


def test_under_join_it_shows_the_servers_updates_and_the_workers_turns(lab):
    lab.train(*Momentum.argv(), workers=1, options=["--trace", "--run-dir", "run"])
    names = [each["name"] for each in spans_in(lab.folder / "run" / "trace.json")]
    updates = len((lab.folder / "run" / "metrics.jsonl").read_text().splitlines())
    assert names.count("update") == updates and names.count("load data") >= updates
