"""run-record.json: what it says, and what it must not."""

import json
import logging
import os
import signal
import time
from datetime import timedelta

import pytest
import torch

import paramserver
from paramserver.launch.interrupts import Terminated
from paramserver.monitor import record, states
from paramserver.monitor.redaction import HIDDEN, Redactor
from tests.harness import TOKEN
from tests.monitor.observing import WATCHED
from tests.monitor.runs import begin, write_run


def test_a_real_run_describes_itself_without_its_token(lab):
    arguments = [WATCHED, "--epochs", 2, "--steps", 3]
    server = lab.server(*arguments, options=["--run-dir", "run", "--mode", "async", "--page", "off"])
    lab.worker(server, *arguments, options=["--name", "den"]).finish()
    server.finish()
    text = (lab.folder / "run" / record.NAME).read_text()
    written = json.loads(text, parse_constant=pytest.fail)
    [start] = written["starts"]
    assert TOKEN not in text and f"server --bind 127.0.0.1:0 --token {HIDDEN} --run-dir" in " ".join(start["command"])
    assert (start["script"], start["arguments"]) == (str(WATCHED), ["--epochs", "2", "--steps", "3"])
    assert start["settings"]["mode"] == "async" and start["versions"]["torch"] == torch.__version__
    assert [(worker["name"], worker["samples"]) for worker in start["workers"]] == [("den", 48)]
    assert start["ending"]["state"] == "finished" and written["format"] == 2
    assert written["results"]["val accuracy"] == 0.25 and written["results"]["accuracy"] == 0.5
    assert any('("den") joined' in event["text"] for event in written["events"])


@pytest.mark.parametrize(
    ("error", "state", "reason"),
    [
        (SystemExit(0), "finished", "ran to its end"),
        (SystemExit(3), "failed", "status 3"),
        (SystemExit("no data"), "failed", "no data"),
        (KeyboardInterrupt(), "stopped", "interrupted"),
        (Terminated(), "stopped", signal.SIGTERM.name),
        (KeyError("x"), "failed", "test_record.py, line"),
        (None, "failed", "NaN or Inf in the loss"),
    ],
)
def test_it_says_how_the_script_ended(tmp_path, error, state, reason):
    model = torch.nn.Linear(1, 1)
    with (
        pytest.raises(type(error) if error else paramserver.Error),
        paramserver.join(model, torch.optim.SGD(model.parameters()), run_dir=tmp_path) as run,
    ):
        for _ in run.steps(2):
            if error:
                raise error
            run.step(float("nan"))
    ending = record.read(tmp_path).starts[-1].ending
    assert ending.state == state and reason in ending.reason


@pytest.mark.parametrize(
    "given",
    [
        "--hf-token SECRET",
        "--api_key=SECRET",
        "--wandbApiKey SECRET",
        "db.password=SECRET",
        "--trust SECRET",
        "--data https://me:SECRET@host/x",
        "--data=https://host/x?a=1&access_token=SECRET&b=2",
        '--config {"secret":"SECRET"}',
        "hf_SECRETaaaaaaaaaaaaaaaaaaaa",
    ],
)
def test_secrets_among_the_arguments_are_hidden(given):
    shown = " ".join(Redactor([], [given.split()]).command(given.split()))
    assert "SECRET" not in shown and HIDDEN in shown


def test_other_arguments_are_kept():
    given = "--max-tokens 9 --tokenizer bpe --key-dim 64 --monkey a --use-auth-token --lr=-1 http://host/a@b a=b"
    words = given.split()
    assert Redactor(["t"], [words]).command(words) == words


def test_a_secret_stays_out_of_events_and_reasons(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "from-the-environment")
    command = ["paramserver", "worker", "--token=-abc", "train.py", "--password", "from-an-argument"]
    recorder = begin(tmp_path, *command[-2:], "\udcff", token="-abc", worker_command=command)
    leak = "-abc, from-an-argument and from-the-environment"
    logging.getLogger("paramserver").warning("It said %s", leak)
    recorder.close(ValueError(leak))
    text = (tmp_path / record.NAME).read_text()
    assert "-abc" not in text and "from-" not in text and text.count(f"{HIDDEN}, {HIDDEN} and {HIDDEN}") == 3
    assert record.read(tmp_path).worker_command == f'paramserver worker --token TOKEN train.py --password "{HIDDEN}"'


def test_a_restart_keeps_the_events_and_leaves_out_the_time_between(tmp_path, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    recorder = begin(tmp_path, "--lr", "1")
    for version in range(1, 11):
        now += 1
        recorder.update(version, 0, 8, {"loss": 1.0}, now)
        paramserver.log(score=version)
    recorder.close(KeyboardInterrupt())
    now += 1000
    begin(tmp_path, "--lr", "2", version=7).close(None)
    written = record.read(tmp_path)
    assert [start.ending.state for start in written.starts] == ["stopped", "finished"]
    assert [event.text.split()[0] for event in written.events] == ["Started.", "Stopped.", "Started", "Finished."]
    assert written.logged == {"score": 7} and written.elapsed(now + 2) == pytest.approx(9, abs=0.01)


def test_a_record_with_no_ending_is_going_on_killed_or_unreachable(tmp_path):
    written = record.read(write_run(tmp_path))
    start, last_written = written.starts[-1], written.written
    start.ending = None

    def state(age, process=os.getpid(), host=start.host):  # noqa: B008
        written.written, start.process, start.host = last_written - timedelta(seconds=age), process, host
        return states.of_record(written, tmp_path).name

    gone = 2**22 + 1
    assert [state(-60, gone), state(5), state(5, gone)] == ["training", "training", "killed"]
    assert [state(60), state(60, gone, "elsewhere")] == ["unreachable", "unreachable"]


def test_a_damaged_record_is_set_aside_and_a_later_format_is_left_alone(tmp_path):
    (tmp_path / record.NAME).write_text('{"format": 2, "wri')
    write_run(tmp_path, version=1)
    assert (tmp_path / f"{record.NAME}.damaged").exists() and "is damaged" in record.read(tmp_path).events[1].text
    (tmp_path / record.NAME).write_text('{"format": 99}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(paramserver.Error, match=r"format 99.*Upgrade"):
        begin(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
