"""What a loop does that cannot work is refused or flagged, with what to change."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import paramserver
from paramserver.monitor import console
from tests.cases import Case, assert_matches_reference
from tests.loops.models import Gan, Unfreezing
from tests.scripts import ALONE, Probe, argv, join_case, play, refusal, train


def test_what_cannot_work_is_refused_at_join():
    def refused(model, optimizer=None):
        with pytest.raises(paramserver.Error) as error:
            paramserver.join(model, optimizer or torch.optim.SGD(model.parameters()))
        return str(error.value)

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    assert "LBFGS needs a closure" in refused(model, torch.optim.LBFGS(model.parameters()))
    assert "nn.ModuleDict" in refused(model[0], torch.optim.SGD(model.parameters()))
    assert "register_step_post_hook" in refused(nn.Embedding(3, 2, max_norm=1))
    assert "to_empty" in refused(nn.Linear(2, 2, device="meta"))
    model[1].weight = nn.Parameter(model[0].weight.t())
    assert "0.weight and 1.weight are two tensors in the same memory" in refused(model)
    model = nn.Linear(2, 2)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    assert "persistent=False" in refused(model)


# Refused or flagged in the loop


def habit(name):
    """A loop with one habit of one-process scripts."""
    model = nn.ModuleDict({"net": Probe(2), "target": Probe(2).requires_grad_(False)})
    model.register_buffer("cache", torch.zeros(1))
    model.register_buffer("later", None)
    net, target = model["net"], model["target"]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scaler = torch.amp.GradScaler("cpu", enabled=name == "scaler")
    run = paramserver.join(model, optimizer, local_steps=4)
    for step in run.steps(14):
        if name == "unfreeze" and step == 5:
            target.requires_grad_()
        if name == "resize":
            model.cache = torch.zeros(3)
        if name == "new buffer":
            model.later = torch.zeros(3)
        scaler.scale((net.weight + target.weight).sum()).backward()
        run.step(0)
        if name == "clamp":
            net.weight.data.clamp_(min=0.5)
        if name == "assign":
            net.weight.data = net.weight.data.clamp(min=0.5)
        if name == "rare copy" and step == 10:
            target.load_state_dict(net.state_dict())
        if name == "rare copy to data" and step == 4:
            target.weight.data.copy_(net.weight.data)


@pytest.mark.parametrize(
    ("name", "mode", "message"),
    [
        ("clamp", "sync", "The loop changed net.weight on a worker"),
        ("clamp", "local", "register_step_post_hook"),
        ("assign", "hogwild", "Change it in place"),
        ("rare copy", "sync", "The loop changed target.weight"),
        ("rare copy to data", "async", "The loop changed target.weight"),
        ("unfreeze", "sync", "target.weight was unfrozen inside the loop"),
        ("resize", "sync", "persistent=False"),
        ("new buffer", "sync", "later was added"),
        ("scaler", "sync", "Drop the scaler"),
    ],
)
def test_a_worker_refuses_what_the_server_would_never_see(lab, name, mode, message):
    assert message in refusal(lab, *argv(habit, name), options=["--mode", mode])


def doubtful_habits(hook):
    case = Case()
    outside = copy.deepcopy(case.model)
    if hook:
        case.model[0].bias.register_hook(lambda gradient: gradient.clamp(-1, 1))
    run = join_case(case)
    for batch in run.batches(case.loader, max_share=3):
        report = case.backward(batch)
        if not hook:
            nn.utils.clip_grad_norm_(case.model.parameters(), 1e6)
        run.step(**report)
        outside[0].bias.data.lerp_(case.model[0].bias.data, 0.1)
    return run.version


@pytest.mark.parametrize(("hook", "warning"), [(False, "The loop changes the gradient"), (True, "A hook sees")])
def test_clipping_a_share_and_averaging_outside_the_model_are_flagged_at_the_server_and_at_its_end(lab, hook, warning):
    assert play(lab, doubtful_habits, hook) == 5
    output = lab.processes[0].output
    assert output.count(warning) == output.count("that is not in the model") == 2
    assert "clip_norm=" in output


def test_alone_clipping_is_flagged_where_max_share_splits_the_batch(lab, caplog):
    logger = console.log
    logger.addHandler(caplog.handler)
    try:
        play(lab, doubtful_habits, False, workers=ALONE)
    finally:
        logger.removeHandler(caplog.handler)
    assert "The loop changes the gradient" in caplog.text


class HabitsThatWorkAlone(Unfreezing):
    """In the middle of an epoch it unfreezes and adds a group. It also clips, and clamps."""

    turns = 0

    def before_epoch(self, epoch):
        pass

    def backward(self, batch):
        self.turns += 1
        if self.turns == 3:
            super().before_epoch(1)
        self.model[2].weight.data.clamp_(-0.1, 0.1)
        report = super().backward(batch)
        nn.utils.clip_grad_value_(self.model.parameters(), 0.01)
        return report


def test_alone_the_loop_may_do_what_it_likes(lab):
    train(lab, HabitsThatWorkAlone, ALONE)
    assert_matches_reference(lab, HabitsThatWorkAlone)


def test_pruning_after_join_is_refused():
    case = Case()
    with join_case(case) as run:
        prune.identity(case.model[0], "weight")
        with pytest.raises(paramserver.Error, match=r"0\.weight was added, removed.*before join"):
            next(run.steps(1))


def test_an_optimizer_that_join_was_not_given_draws_a_warning():
    case = Gan()
    with (
        paramserver.join(case.model, case.optimizers[0], step_scheduler=case.scheduler) as run,
        pytest.warns(match="The SGD on this model"),
    ):
        list(run.steps(0))
    case = Unfreezing()
    with join_case(case) as run:
        list(run.steps(0))
        replacement = torch.optim.Adam(case.model.requires_grad_().parameters())
        with pytest.warns(match=f"The {type(replacement).__name__} on this model.*add_param_group"):
            list(run.steps(0))
