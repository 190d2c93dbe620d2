"""Each way that a `parallel` script ends is recorded as it was."""

import math
import signal
import subprocess
import sys

import pytest
import torch

import paramserver
from paramserver.monitor import record, states
from paramserver.monitor.show import Runs
from paramserver.parallel import startup
from tests.harness import DEADLINE, ROOT, until
from tests.launch.test_parallel import here  # noqa: F401
from tests.monitor.runs import begin, write_run

BEFORE_THE_FIRST_CALL = """
    import pathlib, time, torch, paramserver
    paramserver.parallel(torch.nn.Linear(1, 1))
    print("preparing data")
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    raise KeyError("no data")
"""


def test_before_the_first_call_a_kill_a_worker_and_an_exception_are_recorded(lab):
    run, script = write_run(lab.folder / "run"), lab.script(BEFORE_THE_FIRST_CALL)
    killed = lab.parallel_server(script, options=["--run-dir", "run", "--page", "off"])
    killed.wait_for("preparing data")
    killed.kill()
    server = lab.parallel_server(script, options=["--run-dir", "run", "--page", "off"])
    lab.bare_worker(server, options=["--name", "den"])
    until(lambda: '("den") joined' in server.output, "the worker")
    (lab.folder / "go").touch()
    assert server.wait() == 1
    assert [each["state"] for each in Runs([run]).overview(None)["runs"]] == ["finished", "killed", "failed"]
    written = record.read(run)
    assert written.starts[-1].ending.reason == "train.py, line 7: KeyError: 'no data'"
    assert any('("den") joined' in event.text for event in written.events)


@pytest.mark.parametrize(("logs", "reason"), [(True, "The loss is NaN or Inf."), (False, "The weights are NaN.")])
def test_a_script_that_diverges_and_runs_to_its_end_has_failed(here, tmp_path, logs, reason):  # noqa: F811
    model = paramserver.parallel(torch.nn.Linear(1, 1), **here, run_dir="run")
    optimizer = torch.optim.SGD(model.parameters())
    for scale in (1, 1, math.nan, 1):
        (loss := model(torch.ones(2, 1)).sum() * scale).backward()
        optimizer.step()
        if logs:
            paramserver.log(loss=loss)
    startup.current.close(None)
    written = record.read(tmp_path / "run")
    assert written.starts[-1].ending.state == "failed" and written.starts[-1].ending.reason.startswith(reason)
    assert sum("logged at update 3 is nan" in event.text for event in written.events) == logs


def test_a_loss_that_recovers_is_no_failure_and_release_0_2_0s_finished_nan_is_one(tmp_path):
    recorder, seen = begin(tmp_path, resumable=False), []
    for version, loss in enumerate((1.0, math.inf, 1.0), 1):
        recorder.update(version, None, 8, {}, 0.0)
        paramserver.log(loss=loss)
        recorder._write()
        seen.append(states.of_record(record.read(tmp_path), tmp_path).name)
    recorder.close(None)
    written = record.read(tmp_path)
    assert [*seen, states.of_record(written, tmp_path).name] == ["training", "diverged", "training", "finished"]
    written.logged["loss"] = None
    assert states.of_record(written, tmp_path).name == "failed"


def test_a_signal_that_python_hides_from_exit_handlers_is_recorded(here, tmp_path, monkeypatch):  # noqa: F811
    """As under torchrun, which starts the script with plain `python`."""
    monkeypatch.delattr(sys, "last_value", raising=False)
    model = paramserver.parallel(torch.nn.Linear(1, 1), **here, run_dir="run")
    with pytest.raises(SystemExit), paramserver.join(model, torch.optim.SGD(model.parameters())):
        signal.raise_signal(signal.SIGTERM)
    startup.current._close_at_exit()
    assert record.read(tmp_path / "run").starts[-1].ending.state == "stopped"


@pytest.mark.parametrize(
    ("last_line", "state"),
    [("sys.exit(3)", "exited"), ("with contextlib.suppress(SystemExit): sys.exit(3)", "finished")],
)
def test_under_plain_python_an_exit_is_not_taken_for_the_scripts_end(tmp_path, last_line, state):
    program = "import atexit, contextlib, pathlib, sys\nfrom tests.monitor.runs import begin\n"
    program += f"atexit.register(begin(pathlib.Path(sys.argv[1])).close, None)\n{last_line}"
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, timeout=DEADLINE, check=False)
    ending = record.read(tmp_path).starts[-1].ending
    assert ending.state == state and ("line 4" in ending.reason) == (state == "exited")
