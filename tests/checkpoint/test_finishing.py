"""Only a finished run counts as finished, and a resumed run says what it does not do."""

import contextlib
import copy
import re
import signal
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import paramserver
from paramserver.launch import interrupts
from tests.checkpoint.runs import Stop
from tests.harness import until

ROWS = torch.arange(12.0).double().view(6, 2)


def start(folder, lr=0.01, horizon=10, state=None, frozen=False):
    torch.manual_seed(0)
    model = nn.Linear(2, 1).double()
    model.bias.requires_grad_(not frozen)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, horizon)
    run = paramserver.join(model, optimizer, step_scheduler=scheduler, state=state, run_dir=folder)
    return run, model, optimizer


def one_pass(run, model, stop_at=None, batch_size=2):
    for x in run.batches(DataLoader(ROWS, batch_size)):
        if run.version == stop_at:
            raise Stop
        (loss := model(x).mean()).backward()
        run.step(loss)


def raises_in_a_turn(run, model, wrap):
    for _ in wrap(run.epochs(4)):
        one_pass(run, model, stop_at=4)


def raises_between_loops(run, model, wrap):
    for epoch in wrap(run.epochs(4)):
        one_pass(run, model)
        if epoch == 1:
            raise Stop


def exits(run, model, wrap):
    for epoch in wrap(run.epochs(4)):
        one_pass(run, model)
        if epoch == 1:
            sys.exit(1)


def breaks_from_an_except(run, model, wrap):
    for _ in wrap(run.epochs(4)):
        try:
            one_pass(run, model, stop_at=4)
        except Stop:
            break


def breaks_at_ctrl_c(run, model, wrap):
    for _ in wrap(run.epochs(4)):
        try:
            one_pass(run, model)
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            break


def breaks(run, model, wrap):
    for epoch in wrap(run.epochs(4)):
        one_pass(run, model)
        if epoch == 1:
            break


def returns(run, model, wrap):
    for epoch in wrap(run.epochs(4)):
        one_pass(run, model)
        if epoch == 1:
            return


UNFINISHED = [raises_in_a_turn, raises_between_loops, exits, breaks_from_an_except, breaks_at_ctrl_c]


@pytest.mark.parametrize("wrap", [iter, lambda epochs: tqdm(epochs, leave=False)], ids=["bare", "tqdm"])
@pytest.mark.parametrize("script", [*UNFINISHED, breaks, returns])
def test_only_a_break_finishes_epochs_early_though_the_script_swallows_its_errors(tmp_path, caplog, script, wrap):
    run, model, _ = start(tmp_path)
    with run, contextlib.suppress(Stop, SystemExit):
        script(run, model, wrap)
    run, model, _ = start(tmp_path)
    with run:
        for _ in run.epochs(4):
            one_pass(run, model)
    assert run.version == (12 if script in UNFINISHED else 6)
    said = re.search("version 6, where `break` left run.epochs.. in epoch 1. Nothing was left", caplog.text)
    assert bool(said) == (script not in UNFINISHED)


def test_a_loop_that_was_left_by_break_is_not_taken_up_again(tmp_path, caplog):
    def version(steps):
        run, model, _ = start(tmp_path)
        with run:
            for _ in run.steps(steps):
                (loss := model.weight.sum()).backward()
                run.step(loss)
                if run.version == 3:
                    break
        return run.version

    assert [version(5), version(5), version(6)] == [3, 3, 6]
    assert caplog.text.count("Nothing was left to train") == 1


def test_a_script_that_does_not_come_back_to_its_checkpoint_says_so(tmp_path, caplog):
    for _ in range(2):
        run, model, _ = start(tmp_path)
        with contextlib.suppress(Stop), run:
            while run.version < 4:
                one_pass(run, model, stop_at=5)
    assert "did not come back to where its checkpoint was written" in caplog.text


def stop_in_second_stage(folder, first=1, batch_size=2, after_join=None, **settings):
    run, model, optimizer = start(folder, **settings)
    optimizer.param_groups[0].update(after_join or {})
    with pytest.raises(Stop), run:
        for _ in run.epochs(first):
            one_pass(run, model)
        one_pass(run, model, stop_at=4, batch_size=batch_size)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({}, None),
        ({"lr": 1e-5}, r"lr \(SGD\) is 1e-05 in the script, and the run goes on with 0\.00654"),
        ({"after_join": {"weight_decay": 0.5}}, r"weight_decay \(SGD\) is 0\.5 in the script, .* with 0\.1"),
        ({"horizon": 20}, r"step_scheduler\['T_max'\] is 20 in the script, .* with 10"),
        ({"state": {"args": {"patience": 5}}}, r"state\['args'\]\['patience'\] is 5 in the script, .* with 3"),
        ({"frozen": True}, r"bias\.requires_grad is False in the script"),
        ({"batch_size": 3}, r"batch_size is 3 in the script, .* with 2 in this loop"),
        ({"first": 2}, r"run\.epochs\(2\) is skipped"),
    ],
)
def test_each_setting_that_the_checkpoint_overrides_is_named(tmp_path, caplog, change, named):
    def original():
        return {"state": {"args": {"patience": 3}}, "after_join": {"weight_decay": 0.1}}

    stop_in_second_stage(tmp_path, **original())
    for _ in range(2):
        caplog.clear()
        stop_in_second_stage(tmp_path, **original() | copy.deepcopy(change))
        lines = re.findall(r"\n  (.*)", caplog.text)
        assert len(lines) == len(caplog.records) == bool(named), caplog.text
        assert not named or re.match(named, lines[0])


def test_a_signal_waits_for_the_rest_of_a_turn_but_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(interrupts, "PATIENCE", 0.05)
    run, model, _ = start(tmp_path)
    with pytest.raises(KeyboardInterrupt), run:
        one_pass(run, model)
        for _ in run.steps(2):
            run.step(0.0)
            signal.raise_signal(signal.SIGINT)
            until(lambda: False, "the interrupt")
    # The turn is half done, so the checkpoint before it stays.
    assert torch.load(tmp_path / "checkpoint.pt")["version"] == 3
