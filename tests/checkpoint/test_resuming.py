"""A run that is stopped anywhere resumes where it was."""

import random
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import paramserver
from tests import cases
from tests.cases import AdamW, reference
from tests.checkpoint.runs import Stop, assert_resumes_exactly, contents, stopped, train


class Noisy(AdamW):
    """Draws on every source of randomness, and its loader has a generator of its own."""

    def make_model(self):
        np.random.seed(0), random.seed(0)
        layers = [nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3)]
        return nn.Sequential(*layers).double()

    def make_loader(self):
        return DataLoader(
            self.make_dataset(), self.batch_size, shuffle=True, generator=torch.Generator().manual_seed(3)
        )

    def loss(self, x, y):
        return super().loss(x + np.random.rand() * random.random(), y)


@pytest.mark.parametrize("case", [AdamW, Noisy])
@pytest.mark.parametrize("where", [{"stop_at": 2}, {"stop_at": 5}, {"stop_at": 8}, {"stop_after_epoch": 1}])
def test_a_run_stopped_anywhere_resumes_to_the_same_weights(tmp_path, case, where):
    stopped(case(), tmp_path, **where)
    assert_resumes_exactly(case, tmp_path)


class ChangesBeforeItsBatches(AdamW):
    def before_epoch(self, epoch):
        with torch.no_grad():
            self.model[0].weight.mul_(0.9)


def test_code_that_runs_again_on_resuming_takes_effect_once(tmp_path):
    stopped(ChangesBeforeItsBatches(), tmp_path, stop_at=7)
    assert_resumes_exactly(ChangesBeforeItsBatches, tmp_path)


class ChangesAfterItsBatches(AdamW):
    def after_epoch(self, epoch):
        with torch.no_grad():
            self.model[0].weight.mul_(0.9)


def test_weights_half_edited_by_the_script_are_not_saved(tmp_path):
    stopped(ChangesAfterItsBatches(), tmp_path, stop_after_epoch=1)
    assert_resumes_exactly(ChangesAfterItsBatches, tmp_path)


def test_a_finished_run_has_no_epoch_left_and_a_larger_n_extends_it(tmp_path):
    class Shorter(cases.Momentum):
        epochs = 2

    first, again = Shorter(), Shorter()
    train(Shorter(), tmp_path)
    before = contents(tmp_path)
    train(again, tmp_path, stop_after_epoch=0, stop_at=1)
    assert contents(tmp_path) == before
    torch.testing.assert_close(again.model.state_dict(), reference(Shorter)["weights"], rtol=0, atol=1e-12)
    assert not torch.equal(again.model[0].weight, first.model[0].weight)
    assert_resumes_exactly(cases.Momentum, tmp_path)


def test_a_run_that_stopped_early_counts_as_finished(tmp_path):
    def epochs_run(n):
        case, ran = cases.Momentum(), []
        with paramserver.join(case.model, case.optimizers, step_scheduler=case.scheduler, run_dir=tmp_path) as run:
            for epoch in run.epochs(n):
                for batch in run.batches(case.loader):
                    run.step(**case.backward(batch))
                ran.append(epoch)
                if epoch == 1:
                    break
        return ran

    assert (epochs_run(4), epochs_run(4), epochs_run(5)) == ([0, 1], [], [2, 3, 4])


def test_a_script_with_several_loops_resumes_in_the_right_one(tmp_path):
    def script(folder, stop_at=None):
        case = cases.Momentum()
        decay = torch.optim.lr_scheduler.StepLR(case.optimizers[0], 1, 0.5)
        state = {"decay": decay, "unused": case.scheduler}
        with paramserver.join(case.model, case.optimizers, state=state, run_dir=folder) as run:
            for _ in range(4):
                for batch in run.batches(case.loader):
                    run.step(**case.backward(batch))
                    if run.version == stop_at:
                        raise Stop
                decay.step()
        return case.model.state_dict()

    with pytest.raises(Stop):
        script(tmp_path / "stopped", stop_at=12)
    torch.testing.assert_close(script(tmp_path / "stopped"), script(tmp_path / "whole"), rtol=0, atol=0)


def test_state_of_every_plain_kind_is_restored_in_place(tmp_path):
    saved = {
        "best": np.float32(0.5),
        "history": [1, (2.0, "x"), None],
        "recent": deque([1, 2], maxlen=3),
        "counts": Counter(a=2),
        "seen": {3},
        "nested": {1: b"", "path": Path("a/b")},
        "array": np.arange(3.0),
        "tensor": torch.arange(3.0),
    }
    train(AdamW(), tmp_path, state=dict(saved))
    blank = {"history": [], "recent": deque(maxlen=3), "counts": Counter(a=1), "seen": set(), "nested": {}}
    blank |= {"array": np.zeros(3), "tensor": torch.zeros(3)}
    state = {"best": 0.0, **blank}
    train(AdamW(), tmp_path, state=state)
    assert all(state[key] is container for key, container in blank.items())
    assert state.pop("array").tolist() == state.pop("tensor").tolist() == [0, 1, 2]
    assert state == {key: saved[key] for key in state}


def test_state_that_cannot_be_saved_is_refused_at_join(tmp_path):
    with pytest.raises(paramserver.Error, match=r"state\['logs'\]\[0\] is a object"):
        train(AdamW(), tmp_path, state={"logs": [object()]})
