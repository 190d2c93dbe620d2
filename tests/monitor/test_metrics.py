"""metrics.jsonl and TensorBoard's events."""

import json
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paramserver
from paramserver.monitor.metrics import Metrics
from paramserver.monitor.status import Update
from paramserver.protocol.tensors.average import Totals
from tests.cases import Momentum, reference
from tests.harness import TOKEN, until
from tests.monitor.observing import WATCHED, start


def lines(folder):
    text = (folder / "metrics.jsonl").read_text()
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def update(version):
    return Update(version, 0, 8, Totals({"loss": (float(version), 1.0)}))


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
    drawn = {
        event.step: event.value for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    }
    assert [drawn[line["version"]] for line in written[60:]] == pytest.approx([line["loss"] for line in written[60:]])
    for path in (folder / "metrics.jsonl", *(folder / "tensorboard").iterdir()):
        assert TOKEN.encode() not in path.read_bytes()


def test_resuming_drops_later_steps_and_a_torn_line(tmp_path):
    for first, last in ((0, 1000), (600, 700)):
        metrics = Metrics(tmp_path, first, tensorboard=True)
        earlier = metrics.earlier(10)
        for version in range(first, last):
            metrics.write(update(version + 1))
        metrics.close()
        if not first:
            with metrics.path.open("a") as file:
                file.write('{"version": 1')
    assert [line["version"] for line in lines(tmp_path)] == list(range(1, 701))
    assert len(earlier) == 10 and all(version == values["loss"] <= 600 for version, values in earlier)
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
    """)
    assert lab.start("python", script).finish().count("Cannot write metrics") == 1
    versions = [line["version"] for line in lines(lab.folder / "run")]
    assert versions[-10:] == list(range(291, 301)) and 200 not in versions
