"""metrics.jsonl and TensorBoard's events."""

import json
import math
import signal
import time

import numpy
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paramserver
from paramserver.monitor.curves import Curves
from paramserver.monitor.metrics import Metrics
from tests.cases import Momentum, reference
from tests.harness import TOKEN, until
from tests.monitor.observing import WATCHED, start


def lines(folder):
    text = (folder / "metrics.jsonl").read_text()
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def drawn(folder, name):
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(name)
    return {event.step: event.value for event in events}


def train_alone(folder, steps, each_step=lambda run: None, before=lambda: None, **settings):
    model = torch.nn.Linear(1, 1)
    with paramserver.join(model, torch.optim.SGD(model.parameters()), run_dir=folder, **settings) as run:
        before()
        for _ in run.steps(steps):
            model(torch.ones(1)).sum().backward()
            run.step(1.0, accuracy=0.5)
            each_step(run)


def test_join_after_parallel_records_its_own_updates_epochs_and_losses(lab):
    script = lab.script("""
        import torch, paramserver
        from paramserver.monitor import progress
        progress.FIRST_LINE = progress.LINE_EVERY = 0
        model = paramserver.parallel(torch.nn.Linear(1, 1))
        run = paramserver.join(model, torch.optim.SGD(model.parameters()), run_dir="run")
        for epoch in run.epochs(2):
            for x in run.batches(torch.utils.data.DataLoader(torch.ones(12, 1), 4)):
                model(x).sum().backward()
                run.step(run.version)
            paramserver.log(score=epoch)
    """)
    assert "83%, epoch 2/2, loss 4" in lab.parallel_server(script, options=["--page", "off"]).finish()
    written = [(line["version"], line["epoch"], line["samples"], line["loss"]) for line in lines(lab.folder / "run")]
    assert written == [(version + 1, version // 3, 4, version) for version in range(6)]
    assert [line["logged"] for line in lines(lab.folder / "run")[2::3]] == [{"score": 0}, {"score": 1}]


@pytest.mark.parametrize("alone", [False, True])
def test_the_lines_add_up_to_plain_pytorchs_losses(lab, alone):
    if alone:
        case = Momentum()
        settings = {"step_scheduler": case.scheduler, "clip_norm": case.clip_norm, "run_dir": lab.folder / "run"}
        with paramserver.join(case.model, case.optimizers, **settings) as run:
            for _ in run.epochs(case.epochs):
                for batch in run.batches(case.loader, max_share=5):
                    run.step(**case.backward(batch))
    else:
        lab.train(*Momentum.argv(), options=["--run-dir", "run"])
    written = lines(lab.folder / "run")
    assert [line["version"] for line in written] == list(range(1, 16))
    assert [line["samples"] for line in written] == [12, 12, 12, 12, 3] * 3
    means = [sum(line["loss"] * line["samples"] for line in written if line["epoch"] == e) / 51 for e in range(3)]
    torch.testing.assert_close(means, reference(Momentum)["losses"], rtol=0, atol=1e-9)


def test_a_killed_run_resumes_with_each_step_once(lab):
    folder, arguments = lab.folder / "run", ["--epochs", 2, "--steps", 60]
    server, [worker] = start(lab, *arguments, options=["--tensorboard"])
    server.wait_for("epoch 0 done")
    until(lambda: any(folder.glob("*.pt")) and (folder / "metrics.jsonl").read_text().count("\n") > 65, "more steps")
    server.signal(signal.SIGKILL)
    server.wait()
    again = lab.server(WATCHED, *arguments, options=["--run-dir", "run", "--tensorboard"], bind=server.address)
    assert "Resuming" in again.finish()
    worker.finish()
    written = lines(folder)
    assert [line["version"] for line in written] == list(range(1, 121))
    assert written[0]["metrics"] == {"accuracy": 0.5, "undefined": None}
    assert {line["version"]: line["logged"] for line in written if "logged" in line} == {
        60: {"val accuracy": 0.0},
        120: {"val accuracy": 0.25},
    }
    losses = drawn(folder, "loss")
    assert [losses[line["version"]] for line in written[60:]] == pytest.approx([line["loss"] for line in written[60:]])
    for path in (folder / "metrics.jsonl", folder / "run-record.json", *(folder / "tensorboard").iterdir()):
        assert TOKEN.encode() not in path.read_bytes()


def test_resuming_drops_later_steps_and_a_torn_line(tmp_path):
    for first, last in ((0, 1000), (600, 700)):
        metrics = Metrics(tmp_path, first, tensorboard=True)
        for version in range(first, last):
            metrics.write(version + 1, 0, 8, {"loss": 1.0}, time.time())
        metrics.close()
        if not first:
            with metrics.path.open("a") as file:
                file.write('{"version": 1')
    assert [line["version"] for line in lines(tmp_path)] == list(range(1, 701))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, 701))


def test_a_full_disk_does_not_stop_training_or_tear_a_line(lab):
    script = lab.script("""
        import resource, signal, torch, paramserver
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        model = torch.nn.Linear(1, 1)
        run = paramserver.join(model, torch.optim.SGD(model.parameters()), run_dir="run")
        for step in run.steps(300):
            room = 10_000 if step < 290 else resource.RLIM_INFINITY
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            loss = model(torch.ones(1)).sum()
            loss.backward()
            run.step(loss)
            paramserver.log(step=step)
    """)
    assert lab.start("python", script).finish().count("Cannot write metrics") == 1
    versions = [line["version"] for line in lines(lab.folder / "run")]
    assert versions[-10:] == list(range(291, 301)) and 200 not in versions


def test_logged_figures_join_the_line_of_their_update(tmp_path):
    def each_step(run):
        if run.version % 2 == 0:
            paramserver.log(score=1 / 3, loss=torch.tensor([2.0], requires_grad=True))
            paramserver.log(score=numpy.float32(run.version), accuracy=True, **{"val/gap": math.nan})
            assert lines(tmp_path)[-1]["logged"]["score"] == run.version

    train_alone(tmp_path, 4, each_step, before=lambda: paramserver.log(score=-1), tensorboard=True)
    paramserver.log(score=99)
    written = lines(tmp_path)
    assert [(line["version"], line["samples"], line["loss"]) for line in written] == [
        (0, 0, None),
        *((version, 1, 1.0) for version in (1, 2, 3, 4)),
    ]
    assert written[4]["logged"] == {"score": 4, "loss": 2, "accuracy": 1, "val/gap": None}
    assert written[4]["metrics"] == {"accuracy": 0.5} and "logged" not in written[3]
    assert drawn(tmp_path, "score") == {0: -1, 2: 2, 4: 4}
    assert drawn(tmp_path, "loss (logged)") == {2: 2, 4: 2} and set(drawn(tmp_path, "loss").values()) == {1}


def test_an_update_with_no_loss_takes_the_logged_one_and_is_written_once(tmp_path):
    metrics, seen = Metrics(tmp_path, 0, tensorboard=False), b""
    for version in (1, 2, 3):
        metrics.write(version, None, 8, {}, 0.0)
        metrics.log(version, {"loss": 9.0})
        metrics.log(version, {"loss": version / 2})
        before, seen = seen, metrics.path.read_bytes() if version > 1 else b""
        assert seen.startswith(before)
    metrics.close()
    assert [line["loss"] for line in lines(tmp_path)] == [0.5, 1.0, 1.5]
    assert [curve["name"] for curve in Curves(tmp_path).describe(float)["curves"]] == ["loss"]


@pytest.mark.parametrize(
    ("unnamed", "named", "said"),
    [
        ([{"loss": 1}], {}, r"log\(\*\*figures\)"),
        ([], {"loss": "0.5"}, "loss is '0.5'"),
        ([], {"loss": None}, "loss is None"),
        ([], {"loss": 1j}, "one real number"),
        ([], {"hits": torch.ones(2, 3)}, r"hits has the shape \(2, 3\). Log its mean"),
        ([], {"hits": numpy.ones(2)}, "hits has the shape"),
        ([], {"x" * 65: 1}, "1 to 64 printable"),
        ([], {"a\x1b[2J": 1}, "printable"),
    ],
)
def test_bad_figures_are_named_even_with_no_run(unnamed, named, said):
    with pytest.raises(paramserver.Error, match=said):
        paramserver.log(*unnamed, **named)


def test_a_name_for_each_step_is_refused_and_the_rest_is_kept(tmp_path):
    with pytest.raises(paramserver.Error, match="'loss at 257' is one too many"):
        train_alone(tmp_path, 300, lambda run: paramserver.log(**{f"loss at {run.version}": 1}))
    assert sum("logged" in line for line in lines(tmp_path)) == 256
