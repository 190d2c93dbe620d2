"""A supervisor outlasts whatever becomes of its children."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from paramserver.launch import standby_child, supervisor
from paramserver.launch.standby_child import Interpreter
from paramserver.launch.trust import ServerKey
from paramserver.protocol.errors import Error
from paramserver.settings import Settings


@pytest.fixture
def scene(monkeypatch, tmp_path):
    """Each of its children has ended at once, with `status`."""
    monkeypatch.setenv("PARAMSERVER_CACHE_DIR", str(tmp_path))
    scene = SimpleNamespace(status=0, started=[])

    def child(settings, interpreter, orders):
        scene.started.append((interpreter.python, orders.modules))
        return SimpleNamespace(process=SimpleNamespace(poll=lambda: scene.status), stop=lambda told: scene.status)

    monkeypatch.setattr(supervisor, "Child", child)
    scene.worker = supervisor.Supervisor(Settings(trust=ServerKey.new().text), 0, None)
    yield scene
    scene.worker.close()


def test_a_child_that_keeps_crashing_between_runs_is_not_started_for_ever(scene, said):
    scene.status = -4
    scene.worker._warm_up()
    for _ in range(10):
        scene.worker._mind_idle_child()
    assert len(scene.started) == 3 and len(said) == 1 and "keeps ending with signal 4" in said[0]


def test_only_a_child_that_cannot_start_without_the_last_runs_packages_ends_the_worker(scene):
    scene.status, scene.worker._latest = 1, (Interpreter(), ["harmful"])
    scene.worker._warm_up()
    scene.worker._mind_idle_child()
    assert scene.started == [(None, ["harmful"]), (None, [])]
    with pytest.raises(Error, match="cannot start"):
        scene.worker._mind_idle_child()


def test_an_environment_that_has_been_removed_is_not_started(scene, tmp_path):
    scene.worker._latest = Interpreter(tmp_path / "gone"), ["installed"]
    scene.worker._warm_up()
    assert scene.started == [(None, [])]


def test_a_module_that_exits_as_it_is_imported_does_not_end_the_child(tmp_path, monkeypatch):
    (tmp_path / "parses_arguments.py").write_text("raise SystemExit(2)")
    monkeypatch.syspath_prepend(tmp_path)
    standby_child._import(["parses_arguments"])


def test_a_worker_for_one_run_stays_when_that_run_needs_more_packages(scene):
    worker = scene.worker
    worker._latest = Interpreter(Path("python")), []
    worker._await_run, worker._prepare, worker._serve = Mock(), Mock(), Mock(side_effect=[None, 0])
    assert worker.once(None) == 0 and worker._serve.call_count == 2
