"""How a `parallel` script starts and ends under `run` and `server`, its settings, and `join` after it."""

import json
import shlex
import signal

import pytest
import torch
from torch import nn

import paramserver
from paramserver.launch import context
from paramserver.parallel import startup
from tests.harness import TOKEN
from tests.launch import plain_loop
from tests.launch.plain_loop import STEPS, assert_matches_plain_pytorch, go, spread, status_when, take_result


def test_run_waits_for_its_worker_and_gives_it_a_key_for_that_run_only(lab):
    script = plain_loop.write(lab)
    output = lab.start("paramserver", "run", "--workers", 1, "--shares", "even", "--device", "CPU", script).finish()
    assert spread(output) == (STEPS, 50)
    assert "--trust" not in output and "runs whatever" not in output
    assert not (lab.folder / "private-key").exists()
    assert_matches_plain_pytorch(lab)


def test_a_server_trains_at_once_and_the_printed_command_joins_it_later(lab):
    server = lab.parallel_server(plain_loop.write(lab, pauses=[3]), options=["--shares", "even"])
    server.wait_for("paused at 3")
    command = shlex.split(server.wait_for(r"    (paramserver worker .*)\n")[1])
    assert command[2:] == ["--server", server.address, "--trust", server.key]
    check = lab.start("paramserver", "check", *command[2:]).finish()
    assert "key         ok" in check
    worker = lab.start(*command, "--once")
    server.wait_for("joined")
    go(lab, 3)
    assert spread(server.finish()) == (STEPS - 4, 50)
    assert "runs whatever code the server" in worker.finish()
    assert_matches_plain_pytorch(lab)
    files = [path for path in (lab.folder / "runs").rglob("*") if path.is_file()]
    assert files and not [path for path in files if server.key.encode() in path.read_bytes()]


def test_even_shares_repeat_bit_for_bit_and_join_resumes_to_the_same_bits(lab, lan):
    """With dropout and BatchNorm, and tensors large enough for the workers to sum them along a chain."""
    network, how = lan(3), {"noisy": True, "width": 200}
    results = []
    for _ in range(2):
        server, _ = lab.spread(plain_loop.write(lab, **how), lan=network)
        assert spread(server.output)[0] == STEPS
        results.append(take_result(lab))

    script = plain_loop.write(lab, **how, join={"run_dir": "kept", "checkpoint_every": 0}, pauses=[7])
    server = lab.parallel_server(script, options=["--shares", "even", "--min-workers", 2], host=network.hosts[0])
    workers = [lab.bare_worker(server, host=host) for host in network.hosts[1:]]
    server.wait_for("paused at 7")
    server.signal(signal.SIGTERM)
    assert server.wait() == 128 + signal.SIGTERM
    assert "To resume, start again with the same options and --run-dir" in server.output
    go(lab, 7)
    server, _ = lab.spread(script, lan=network)
    assert "epoch 2, version 7" in server.output and spread(server.output)[0] == STEPS - 7
    results.append(take_result(lab))

    assert all(torch.equal(results[0][name], other[name]) for other in results[1:] for name in other)
    # They hold the code of the run that was stopped, so they end and do not join the next.
    assert [worker.finish().count("Joined the run") for worker in workers] == [1, 1]
    assert len(list((lab.folder / "runs").iterdir())) == 2
    lines = [json.loads(line) for line in (lab.folder / "kept" / "metrics.jsonl").read_text().splitlines()]
    assert [line["version"] for line in lines] == list(range(1, STEPS + 1))


@pytest.mark.parametrize("where", ["flag", "keyword"])
def test_compression_reaches_the_server(lab, where):
    how = {"settings": {"compress": "int8"}} if where == "keyword" else {}
    options = ["--compress", "int8"] if where == "flag" else []
    server = lab.parallel_server(plain_loop.write(lab, pauses=[0], **how), options=options)
    assert status_when(server, lambda status: True)["compress"] == "int8"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["server", "--bind", "127.0.0.1:0", "--mode", "async"], "--mode async does not apply to parallel()"),
        (["run", "--mode", "local", "--local-steps", "5"], "--mode local does not apply to parallel()"),
        (["run", "--max-staleness", "2"], "--max-staleness 2 does not apply to parallel()"),
        (["run", "--workers", "1", "--min-workers", "2"], "starts 1 workers and needs 2"),
        (
            ["worker", "--server", "127.0.0.1:1", "--token", TOKEN],
            "paramserver worker --server 127.0.0.1:1 --trust KEY",
        ),
    ],
)
def test_a_command_that_does_not_suit_parallel_gets_one_message(lab, command, said):
    process = lab.start("paramserver", *command, plain_loop.write(lab))
    (message,) = process.fail().splitlines()
    assert said in message and process.wait() == 2


def test_settings_that_do_nothing_are_named_once(lab):
    options = ["--token", TOKEN, "--checkpoint-every", 5]
    output = lab.parallel_server(plain_loop.write(lab), options=options).finish()
    assert output.count("--token does not apply") == output.count("--checkpoint-every has no effect") == 1


@pytest.fixture
def here(monkeypatch, tmp_path):
    """Settings for a server in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(context, "current", None)
    monkeypatch.setattr(startup, "left_for_join", {})
    monkeypatch.setattr("paramserver.monitor.console.show_log", lambda: None)
    yield {"role": "server", "bind": "127.0.0.1:0", "page": "off"}
    if startup.current:
        startup.current.close(None)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"mode": "hogwild"}, "mode='hogwild' does not apply"),
        ({"local_steps": 4}, "local_steps=4 does not apply"),
        ({"role": "worker"}, "its workers need no script"),
        ({"kep": "loss"}, "Did you mean 'keep'"),
        ({"clip_norm": 1.0}, "no setting 'clip_norm'. The settings are"),
        ({"device": "cuda:x"}, "device needs a device of torch's"),
    ],
)
def test_a_keyword_that_does_not_apply_is_refused_also_alone(here, settings, said):
    with pytest.raises(paramserver.Error, match=said):
        paramserver.parallel(nn.Linear(1, 1), **settings)


def test_later_calls_share_the_first_ones_server_and_cannot_change_it(here):
    model = paramserver.parallel(nn.Linear(1, 1), **here, shares="even")
    first, optimizer = startup.current, torch.optim.SGD(model.parameters())
    paramserver.parallel(nn.Linear(1, 1), shares="even")
    assert startup.current is first
    with pytest.raises(paramserver.Error, match="compress='int8' comes too late"):
        paramserver.parallel(nn.Linear(1, 1), compress="int8")
    with pytest.raises(paramserver.Error, match="mode='async' does not apply"):
        paramserver.join(model, optimizer, mode="async")
    with pytest.raises(paramserver.Error, match="cannot make a Server"):
        paramserver.Server(model, optimizer)


def train(model, **settings):
    """The version from which a run of three steps started."""
    with paramserver.join(model, torch.optim.SGD(model.parameters()), **settings) as run:
        start = run.version
        for _ in run.steps(3):
            loss = model(torch.ones(2, 1)).mean()
            loss.backward()
            run.step(loss)
    return start


@pytest.mark.parametrize("serves", [False, True])
def test_join_resumes_only_from_a_run_dir_that_it_or_its_parallel_was_given(here, serves):
    def model(**settings):
        return paramserver.parallel(nn.Linear(1, 1), **(here if serves else {}), **settings)

    assert [train(model(), run_dir="a"), train(model()), train(model()), train(model(), run_dir="a")] == [0, 0, 0, 3]
    assert train(model(run_dir="a")) == 3


def test_figures_that_are_logged_before_the_first_call_are_kept(here, tmp_path):
    paramserver.parallel(nn.Linear(1, 1), **here, run_dir="kept")
    paramserver.log(baseline=0.5)
    startup.current.close(None)
    assert json.loads((tmp_path / "kept" / "metrics.jsonl").read_text())["logged"] == {"baseline": 0.5}


@pytest.mark.parametrize(("settings", "said"), [({"min_workers": 0}, "needs 1 or more"), ({"device": "cpu"}, "is for")])
def test_a_setting_of_parallel_is_refused_by_join(here, settings, said):
    with pytest.raises(paramserver.Error, match=said):
        train(nn.Linear(1, 1), **here, **settings)


def test_parallel_after_join_is_refused(lab):
    script = lab.script("""
        import torch, paramserver
        model = torch.nn.Linear(1, 1)
        paramserver.join(model, torch.optim.SGD(model.parameters()))
        paramserver.parallel(model)
    """)
    assert "line 5: parallel() was called after join()" in lab.server(script).fail()
