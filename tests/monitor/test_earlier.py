"""A start that does not resume is a run of its own, and the one before it stays whole."""

import contextlib
import itertools
import json
import os

import pytest
import torch

import paramserver
from paramserver.monitor import earlier, record
from paramserver.monitor.show import Runs
from paramserver.parallel import startup
from paramserver.protocol import system
from tests.launch.test_parallel import here, train  # noqa: F401
from tests.monitor.runs import begin, write_run


def rows(folder):
    shown = Runs([folder]).overview(None)
    return {run["name"]: (run["state"], run["version"], *run["arguments"]) for run in shown["runs"]}


def versions(folder):
    return [json.loads(line)["version"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_each_start_keeps_its_own_arguments_and_figures(tmp_path, caplog):
    caplog.set_level("INFO", "paramserver")
    run = write_run(tmp_path / "run", "--lr", "0.1", logged={"score": 0.5}, tensorboard=True)
    before = {path.relative_to(run): path.read_bytes() for path in run.rglob("*") if path.is_file()}
    write_run(run, "--lr", "9", updates=5, loss=lambda _: 7.0)
    assert {path: (run / "earlier-1" / path).read_bytes() for path in before} == before
    assert rows(tmp_path) == rows(run) == {"run/earlier-1": ("finished", 20, "0.1"), "run": ("finished", 5, "9")}
    assert record.read(run).results == {"loss": 7} and "earlier-1" in record.read(run).events[1].text


def test_a_resumed_run_has_each_value_that_it_was_trained_with(tmp_path):
    write_run(tmp_path / "other", "--lr", "5")
    write_run(tmp_path / "run", "--lr", "1", updates=10)
    write_run(tmp_path / "run", "--lr", "2", version=10, updates=15)
    write_run(tmp_path / "run", "--lr", "3", version=10, updates=20)
    write_run(tmp_path / "run", "--lr", "4", version=20, error=KeyError())
    assert rows(tmp_path)["run"] == ("failed", 20, "1, then 3")


def test_a_killed_run_is_set_aside_as_killed(tmp_path):
    written = record.read(write_run(tmp_path))
    written.starts[-1].ending = None
    record.write(tmp_path, written)
    write_run(tmp_path)
    assert record.read(tmp_path / "earlier-1").events[-1].text.startswith("Killed.")
    assert rows(tmp_path)[f"{tmp_path.name}/earlier-1"] == ("killed", 20)


def test_dying_between_any_two_moves_loses_nothing(tmp_path, monkeypatch):
    for survived in itertools.count():
        run, moves = write_run(tmp_path / str(survived), updates=10), itertools.count()

        def replace(source, target, last=survived, moves=moves):
            if "earlier" in f"{source} {target}".replace(str(tmp_path), "") and next(moves) == last:
                raise KeyboardInterrupt
            os.replace(source, target)

        with monkeypatch.context() as patched, contextlib.suppress(KeyboardInterrupt):
            patched.setattr(system, "replace", replace)
            assert begin(run, resumable=False).withdraw()
        write_run(run, version=10)
        assert versions(run) == list(range(1, 21)) and len(record.read(run).starts) == 2
        assert not list(run.glob("earlier*"))
        if next(moves) <= survived:
            break
    assert survived > 2 * len(earlier.FILES)


def test_join_resumes_its_run_after_a_start_that_failed_before_it(here, tmp_path):  # noqa: F811
    def start(error=None):
        model = paramserver.parallel(torch.nn.Linear(1, 1), **here, run_dir="run")
        paramserver.log(baseline=1)
        if not error:
            with paramserver.join(model, torch.optim.SGD(model.parameters())) as run:
                for _ in run.steps(3 + run.version):
                    model(torch.ones(2, 1)).sum().backward()
                    run.step(1.0)
        startup.current.close(error)
        return {name: row[:2] for name, row in rows(tmp_path).items()}

    assert start() == {"run": ("finished", 3)}
    assert start(KeyError("data")) == {"run/earlier-1": ("finished", 3), "run": ("failed", 0)}
    assert start() == {"run/earlier-2": ("failed", 0), "run": ("finished", 6)}
    assert versions(tmp_path / "run") == list(range(7)) and len(record.read(tmp_path / "run").starts) == 2


def test_a_join_that_names_the_directory_leaves_no_other(here, tmp_path):  # noqa: F811
    model = paramserver.parallel(torch.nn.Linear(1, 1), **here, trace=True)
    assert len(list(tmp_path.glob("runs/*/run-record.json"))) == 1
    paramserver.log(baseline=0.5)
    train(model, run_dir="kept")
    startup.current.close(None)
    assert not (tmp_path / "runs").exists() and record.read(tmp_path / "kept").logged == {"baseline": 0.5}
    assert [path.name for path in tmp_path.glob("kept/trace*")] == ["trace.json"]


def test_a_checkpoint_that_does_not_fit_is_a_failure_of_its_own(here, tmp_path):  # noqa: F811
    train(paramserver.parallel(torch.nn.Linear(1, 1), **here), run_dir="kept")
    startup.current.close(None)
    with pytest.raises(paramserver.Error) as raised:
        train(paramserver.parallel(torch.nn.Linear(1, 2), **here), run_dir="kept")
    startup.current.close(raised.value)
    assert rows(tmp_path) == {"kept/earlier-1": ("finished", 3), "kept": ("failed", 0)}
