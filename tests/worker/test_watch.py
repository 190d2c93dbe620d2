"""The watch on a worker's turns, driven as a session drives it."""

import contextlib
import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import paramserver
from paramserver.protocol import messages
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.tensors.optimizers import Optimizers
from paramserver.worker.loops.sources import Loop
from paramserver.worker.loops.watch import turn
from paramserver.worker.loops.watch.turn import JoinArguments, TurnWatch

RARE = 7
"""A turn in which no tensor is read whole."""


class Scaled(nn.Linear):
    peak = 1.0

    def get_extra_state(self):
        return {"peak": self.peak, "fresh": torch.full((300,), 0.5), "undefined": float("nan")}


class Script:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), Scaled(40, 2))
        self.weight, self.x = self.model[0].weight, torch.randn(4, 40)
        self.alias, self.shadow = self.weight.detach(), torch.zeros(40, 40)
        self.array = self.alias.numpy()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 100)
        self.state = {"step": 1000, "losses": [], "long": [0] * 500, "seen": torch.zeros(3), "epochs": self.scheduler}
        self.dataset = TensorDataset(self.x.clone())
        self.dataset.priorities = np.zeros(4)
        self.loader = DataLoader(self.dataset, 2, sampler=WeightedRandomSampler([1, 1, 1, 1], 4))

    def run(self, before=None, after=None, joined=True):
        """`before` and `after` run.step, in one rare turn. Returns the warnings."""
        tensors, said = ModelTensors(self.model), []
        watch = TurnWatch(
            tensors,
            Optimizers(tensors, [self.optimizer]),
            JoinArguments(self.state, []) if joined else None,
            said.append,
        )
        loop = Loop.of_batches(self.loader, None, None, False)
        watch.enter_loop(loop, messages.LoopOpened((0, 0, 0), loop.source, [], [], 0), own_steps=False)
        try:
            for number in range(1, RARE + 2):
                watch.written(tensors.parameters, tensors.parameters)
                watch.begin_turn(whole_gradient=False)
                if before and number == RARE:
                    before(self)
                self.loss = self.model(self.x).sum()
                self.loss.backward()
                watch.before_step()
                self.model.zero_grad()
                watch.after_step()
                if after and number == RARE:
                    after(self)
                watch.end_turn()
            watch.exit_loop()
        finally:
            watch.close()
        assert not _get_current_function_mode_stack()
        return said


@pytest.fixture(autouse=True)
def no_look_through_all_objects(monkeypatch):
    monkeypatch.setattr(turn, "living", lambda *_: [])


def line_of(function):
    return f"test_watch.py, line {function.__code__.co_firstlineno}"


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: s.weight.data[3, 5].zero_(),
        lambda s: s.alias.__setitem__((3, 5), 0),
        lambda s: np.put(s.weight.detach().numpy(), 125, 0),
        lambda s: torch._foreach_mul_([s.weight.data], 0.5),
        lambda s: torch.clamp(s.shadow, 0, out=s.alias),
        lambda s: setattr(s.weight, "data", s.weight.data.clamp(max=0.15)),
        lambda s: s.model[0].load_state_dict({"weight": s.shadow}, strict=False),
    ],
)
def test_any_edit_after_the_step_is_refused_with_its_line(edit):
    with pytest.raises(paramserver.Error, match=rf"changed 0\.weight on a worker \({line_of(edit)}\).*post_hook"):
        Script().run(after=edit)


@pytest.mark.parametrize(
    ("when", "edit", "remedy"),
    [
        ("before", lambda s: s.weight.data.masked_fill_(s.alias.abs() < 0.05, 0), "first batch"),
        ("before", lambda s: s.alias[3, 5].zero_(), "post_hook"),
        ("before", lambda s: s.alias.add_(0.1).sub_(0.1), "from a clone"),
        ("after", lambda s: s.array.fill(0), "post_hook"),
    ],
)
def test_an_edit_that_no_call_shows_is_refused_in_whichever_turn(when, edit, remedy):
    with pytest.raises(paramserver.Error, match=rf"changed 0\.weight.*test_watch\.py, line.*{remedy}"):
        Script().run(**{when: edit})


def swap_in_and_back(s):
    kept = s.weight.data
    s.weight.data = s.shadow
    s.weight.data = kept.clone()


@pytest.mark.parametrize(
    "use",
    [
        lambda s: s.shadow.lerp_(s.alias, 0.1),
        lambda s: torch._foreach_lerp_([s.shadow], [s.alias], 0.1),
        lambda s: s.model.eval()(s.x),
        lambda s: copy.deepcopy(s.model),
        lambda s: torch.save(s.model.state_dict(), io.BytesIO()),
        lambda s: s.model[1].running_mean.add_(1),
    ],
)
def test_a_use_after_the_step_draws_one_warning_with_its_line(use):
    (warning,) = Script().run(after=use)
    assert warning.startswith(f"{line_of(use)}: The turn uses")


def test_weights_that_are_swapped_and_put_back_are_no_edit():
    (warning,) = Script().run(after=swap_in_and_back)
    assert "uses 0.weight" in warning


def test_a_compiled_model_cannot_hide_its_use():
    (warning,) = Script().run(after=lambda s: torch.compile(s.model[0], backend="eager")(s.x))
    assert "after run.step()" in warning


def test_a_worker_program_may_read_its_model_and_not_edit_it():
    assert not Script().run(after=lambda s: s.model(s.x), joined=False)
    with pytest.raises(paramserver.Error, match=r"changed 0\.weight"):
        Script().run(after=lambda s: s.weight.data.mul_(2), joined=False)


def harmless(s):
    s.model.zero_grad(), s.optimizer.zero_grad(), s.model.train(), s.loss.item(), s.scheduler.get_last_lr()
    s.x.to(next(s.model.parameters()).device).type_as(s.weight), s.weight.shape, s.weight.new_zeros(2)
    sum(each.numel() for each in s.model.parameters()), s.dataset[0], torch.eye(2).to_sparse().sum()
    torch.vmap(torch.sin)(s.x)
    s.state["step"] += 0


def test_bookkeeping_draws_nothing():
    assert not Script().run(harmless, harmless)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda s: s.state.update(step=1001), "state['step']"),
        (lambda s: s.state.update(new=0), "state"),
        (lambda s: s.state["losses"].append(0), "state['losses']"),
        (lambda s: s.state["long"].append(0), "state['long']"),
        (lambda s: s.state["seen"].add_(1), "state['seen']"),
        (lambda s: s.scheduler.step(), "state['epochs'].last_epoch"),
        (lambda s: setattr(s.model[2], "peak", 1.001), "the extra state of 2"),
        (lambda s: setattr(s.loader.batch_sampler, "batch_size", 3), "loader.batch_sampler.batch_size"),
        (lambda s: s.loader.sampler.weights[1].mul_(2), "loader.sampler.weights"),
        (lambda s: s.dataset.priorities.fill(1), "loader.dataset.priorities"),
    ],
)
def test_a_change_to_what_the_server_keeps_is_named(when, change, name):
    (warning,) = Script().run(**{when: change})
    assert f"changes {name}. Only workers" in warning and warning.startswith("test_watch.py, line")


def test_a_rate_that_is_set_by_hand_is_refused():
    with pytest.raises(paramserver.Error, match="LambdaLR"):
        Script().run(before=lambda s: s.optimizer.param_groups[0].update(lr=0.5))


@contextlib.contextmanager
def default_device():
    torch.set_default_device("cpu")
    yield
    torch.set_default_device(None)


@pytest.mark.parametrize("mode", [BaseTorchFunctionMode, lambda: torch.device("cpu"), default_device])
def test_the_step_may_be_inside_a_mode_of_the_scripts_own(mode):
    script, said = Script(), []
    watch = TurnWatch(ModelTensors(script.model), None, JoinArguments({}, []), said.append)
    watch.begin_turn(whole_gradient=True)
    with mode():
        watch.after_step()
    script.weight.sum()
    watch.end_turn()
    assert len(said) == 1 and not _get_current_function_mode_stack()


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRUCell])
@pytest.mark.parametrize("carries", [False, True])
def test_only_a_state_that_goes_from_turn_to_turn_is_flagged(layer, carries):
    model, said, hidden = layer(2, 2), [], None
    watch = TurnWatch(ModelTensors(model), None, JoinArguments({}, []), said.append)
    loop = Loop.of_batches(range(2), None, None, False)
    watch.enter_loop(loop, messages.LoopOpened((0, 0, 0), loop.source, [], [], 0), own_steps=False)
    for _ in range(6):
        watch.begin_turn(whole_gradient=True)
        for _ in range(2):
            hidden = model(torch.ones(1, 2), hidden)
            hidden = hidden[1] if layer is nn.LSTM else hidden
        hidden = hidden if carries else None
        watch.before_step()
    assert len(said) == carries and not model._forward_hooks
