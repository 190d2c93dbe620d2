"""Habits of one-process scripts in a real run: each is named, and its remedy ends where plain PyTorch does."""

import copy
import math
import os
import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

import paramserver
from tests import cases
from tests.scripts import ALONE, Probe, argv, play

AGAIN = "Before you use the result"
WORDS = ["ant", "bee", "cat"]
UPDATES = 15


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


class FromFirstBatch(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(6))
        self.register_buffer("ready", torch.tensor(False))
        self.register_buffer("mix", torch.randn(6, 6), persistent=persistent)

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.mean(0)), self.ready.fill_(True)
        return (x + self.shift) @ self.mix


class Everything:
    """A job with every habit that has a remedy under `join`."""

    def __init__(self, seed=0, persistent=True):
        data = torch.Generator().manual_seed(0)
        x = torch.randn(80, 6, generator=data, dtype=torch.float64)
        classes = sorted(set(WORDS))
        y = torch.tensor([classes.index(WORDS[at]) for at in x[:, :3].argmax(1)])
        # In each half of a batch the second half is ignored, so that a share can have no label at all.
        y[:64][torch.arange(64) % 8 >= 4] = -100
        self.dataset, self.validation = TensorDataset(x[:64], y[:64]), (x[64:], y[64:])
        torch.manual_seed(seed)
        self.model = nn.Sequential(FromFirstBatch(persistent), nn.Tanh(), nn.Linear(6, 3)).double()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.5)
        self.shadow, self.last, self.updates = torch.zeros(3, 6, dtype=torch.float64), {}, 0
        self.best = math.inf, None
        self.optimizer.register_step_pre_hook(self.optimistic)

    def optimistic(self, *_):
        """It keeps each gradient until the next step."""
        for weight in self.model.parameters():
            gradient = weight.grad
            weight.grad, self.last[weight] = 2 * gradient - self.last.get(weight, gradient), gradient

    def loss(self, x, y, step):
        logits = self.model(x)
        return F.cross_entropy(logits, y) + step / 50 * logits[y >= 0].square().mean()

    @torch.no_grad()
    def after_update(self, *_):
        self.updates += 1
        weight = self.model[2].weight
        self.shadow.lerp_(weight, 0.1)
        if self.updates % 7 == 0:
            weight.masked_fill_(weight.abs() < weight.abs().median(), 0)
        x, y = self.validation
        if self.updates % 5 == 0 and (score := F.cross_entropy(self.model(x), y).item()) < self.best[0]:
            self.best = score, copy.deepcopy(self.model.state_dict())

    def result(self):
        return self.model.state_dict(), self.shadow, self.best, self.updates


def rate(step):
    return min((step + 1) / 4, 4 / (step + 1))


def with_every_habit():
    job = Everything()
    job.model(job.dataset[:8][0])
    for _ in range(10):
        for at, (x, y) in enumerate(DataLoader(job.dataset, 8)):
            job.optimizer.param_groups[0]["lr"] = 0.5 * rate(job.updates)
            (job.loss(x, y, job.updates) / 2).backward()
            if at % 2:
                job.optimizer.step()
                job.optimizer.zero_grad()
                job.after_update()
            if job.updates == UPDATES:
                return job.result()
    raise AssertionError


def with_every_remedy():
    job = Everything(int(os.environ.get("SEED", 0)))
    job.model(job.dataset[:8][0])
    job.optimizer.register_step_post_hook(job.after_update)
    scheduler = torch.optim.lr_scheduler.LambdaLR(job.optimizer, rate)
    run = paramserver.join(job.model, job.optimizer, step_scheduler=scheduler)
    for _ in run.epochs(10):
        for x, y in run.batches(DataLoader(job.dataset, 16), max_share=4, limit=UPDATES - run.version):
            (loss := job.loss(x, y, run.version)).backward()
            run.step(loss, weight=(y != -100).sum())
        if run.is_server and run.version >= UPDATES:
            break
    return job.result()


def test_the_remedies_end_on_the_result_of_the_habits(lab):
    command, expected = argv(with_every_remedy), with_every_habit()
    assert_same(play(lab, with_every_remedy, workers=ALONE), expected)
    server = lab.server(*command, options=["--min-workers", 2])
    for process in [*(lab.worker(server, *command, env={"SEED": seed}) for seed in (1, 2)), server]:
        assert AGAIN not in process.finish()
    assert_same(cases.result(lab), expected)


class Recurrent(nn.GRU):
    peak = 1.0

    def get_extra_state(self):
        return self.peak


def needs_whole_batches(spread):
    """Pairs of samples, a carried state, sharpness-aware steps, extra state, and a loader that a turn changes."""
    torch.manual_seed(0)
    model, hidden = Recurrent(2, 2).double(), torch.zeros(1, 8, 2, dtype=torch.float64)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(torch.randn(48, 3, 2).double(), 8)
    if spread:
        paramserver.parallel(model, dim=1, strict=True)
    for x in loader:
        x = (0.7 * x + 0.3 * x.view(-1, 2, 3, 2).flip(1).view_as(x)).transpose(0, 1) / model.peak
        model(x, hidden)[0].square().mean().backward()
        climbs = [0.05 * weight.grad for weight in model.parameters()]
        torch._foreach_add_([weight.data for weight in model.parameters()], climbs)
        optimizer.zero_grad()
        outputs, last = model(x, hidden)
        outputs.square().mean().backward()
        torch._foreach_sub_([weight.data for weight in model.parameters()], climbs)
        optimizer.step()
        optimizer.zero_grad()
        hidden, model.peak = last.detach(), max(model.peak, x.abs().max().item())
        loader.dataset.mul_(0.9)
    return model.state_dict()


def test_parallel_is_the_remedy_where_a_share_will_not_do(lab):
    lab.spread(*argv(needs_whole_batches, True), workers=1)
    assert_same(cases.result(lab), needs_whole_batches(False))


def distilling(how):
    """Each epoch copies a teacher and picks the hardest samples, and the server's validation lowers a loss weight."""
    torch.manual_seed(0)
    net, x = nn.Linear(3, 2).double(), torch.randn(16, 3, dtype=torch.float64)
    model = nn.ModuleDict({"net": net, "teacher": copy.deepcopy(net).requires_grad_(False)})
    optimizer, teacher = torch.optim.SGD(net.parameters(), 0.1), model.teacher
    state = {"weight": 1.0, "decay": 1.0, "scale": torch.ones(())}
    run = None if how == "plain" else paramserver.join(model, optimizer, state=state)
    for _ in run.epochs(3) if run else range(3):
        state["decay"] *= 0.5
        factor = state["decay"] * state["weight"]
        if how == "copies":
            teacher = copy.deepcopy(net)
        elif not run or run.is_server:
            teacher.load_state_dict(net.state_dict())
        hardest = DataLoader(x, 4, sampler=(net(x) - 1).square().sum(1).topk(8).indices.tolist())
        for batch in run.batches(hardest) if run else hardest:
            loss = factor * (net(batch) - 1).square().mean() + state["weight"] * F.mse_loss(net(batch), teacher(batch))
            (loss * state["scale"]).backward()
            run.step(loss) if run else (optimizer.step(), optimizer.zero_grad())
        validation = net(x).mean()
        if not run or run.is_server:
            state["weight"] *= validation.sigmoid().item()
            state["scale"] = state["scale"] / (2 if how == "tensor" else 1)
    return net.state_dict()


def test_what_the_server_changes_between_loops_reaches_the_turns(lab):
    assert_same(play(lab, distilling, "in place"), distilling("plain"))
    assert AGAIN not in lab.processes[0].output


# Named


@pytest.mark.parametrize(("how", "said"), [("copies", r"a tensor that test_habits.py, line \d+"), ("tensor", "state")])
def test_a_turn_that_uses_what_only_the_server_has_right(lab, how, said):
    play(lab, distilling, how, workers=1)
    assert re.search(f"The turn uses {said}.* is not the server's", lab.processes[0].output.partition(AGAIN)[2])


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def streaming(sharded):
    model = Probe(8)
    run = paramserver.join(model, model.sgd())
    rows = range(8)[run.worker_id :: 2] if sharded else range(8)
    for batch in run.batches(DataLoader(Rows(rows), 2), own_data=True):
        run.step(model.count(batch))
    return model.values()


def test_a_stream_that_each_worker_has_a_part_of_counts_each_sample_once(lab):
    assert play(lab, streaming, True) == [1 / 4] * 8
    assert AGAIN not in lab.processes[0].output


def losing_things(_label):
    model, state, shadow = Probe(8), {"step": 0}, torch.zeros(8, dtype=torch.float64)
    run = paramserver.join(model, model.sgd(), state=state)
    for batch in run.batches(DataLoader(Rows(range(8)), 2), own_data=True):
        state["step"] += 1
        run.step(model.count(batch))
    for step in run.steps(12):
        model.backward(1)
        run.step(0) if step % 4 == 3 else run.skip()
        if step == 6 and run.is_server:
            print("validating")
        if step == 11:
            shadow.lerp_(model.weight.detach(), 0.1)


def test_what_a_turn_loses_is_said_on_both_machines_and_again_at_the_end(lab):
    server = lab.server(*argv(losing_things, "today"), options=["--min-workers", 2])
    odd, other = (lab.worker(server, *argv(losing_things, label)) for label in ("yesterday", "today"))
    first = losing_things.__code__.co_firstlineno
    for process in (server, odd):
        during, again = process.finish().split(AGAIN)
        for warning in (
            '["yesterday"] on the worker and',
            f"test_habits.py, line {first + 3}: A turn of this loop changes state['step']",
            f"line {first + 8}: run.skip() throws away",
            f"line {first + 9}: run.is_server is never true",
            f"line {first + 12}: The turn uses weight",
        ):
            assert warning in during and warning in again
    assert "began with the same batch" in server.output and "yesterday" not in other.finish()


def stops(how):
    model = Probe(4)
    run = paramserver.join(model, model.sgd())
    for _ in run.epochs(3):
        for batch in run.batches(DataLoader(range(40), 4)):
            assert how != "pairs" or 21 not in batch
            run.step(model.backward(1) + (math.nan if how == "no label" and 21 in batch else 0))
            if run.version == 6 and how == "mask":
                model.weight.data[1] = 0
            if run.version >= 6 and how == "break":
                break
        if how == "break":
            break


@pytest.mark.parametrize(
    ("how", "status", "said"),
    [
        ("mask", 2, r"error: The loop changed weight on a worker \(test_habits.py, line \d+\)"),
        ("break", 2, r"error: test_habits.py, line \d+: A break inside a turn.*limit=N - run.version"),
        ("pairs", 1, "a turn gets only a share.*parallel"),
        ("no label", 1, r"a mean over nothing.*weight="),
    ],
)
def test_a_server_whose_workers_all_stop_ends_with_the_cause(lab, how, status, said):
    server = lab.server(*argv(stops, how), options=["--min-workers", 2, "--shares", "even"])
    workers = [lab.worker(server, *argv(stops, how)) for _ in range(2)]
    assert server.wait() == status
    server.wait_for(said)
    if how == "break":
        assert "limit=N" in workers[0].wait_for("not final. (.*)")[1]


class Wrapped(torch.utils.data.Dataset):
    def __init__(self, part):
        self.part = part

    def __len__(self):
        return len(self.part)

    def __getitem__(self, index):
        return self.part[index]


def experiment():
    """ODD says how this machine differs. The data changes with the epoch, on every machine alike."""
    odd = os.environ.get("ODD")
    job = Everything(seed=int(odd == "constants"), persistent=False)
    x, y = job.dataset.tensors
    job.model(x)
    split = torch.Generator().manual_seed(int(odd == "split"))
    rows = list(Wrapped(random_split(TensorDataset(x, y.abs() % 3), [48, 16], split)[0]))
    run = paramserver.join(job.model, job.optimizer)
    for epoch in run.epochs(2):
        if odd == "shuffles later" and epoch:
            random.shuffle(rows)
        labelled = [(x * (1 + epoch), (y + (odd == "labels")) % 3) for x, y in rows]
        for batch in run.batches(DataLoader(labelled, 16, shuffle=True)):
            (loss := job.loss(*batch, 0)).backward()
            run.step(loss)
    return job.model.state_dict()


def test_workers_with_another_experiment_are_refused_before_they_count(lab):
    server = lab.server(*argv(experiment))
    for odd, said in {
        "labels": "differs: its part [1] is",
        "split": "differs: its part [0] has other values",
        "constants": "The model's 0.mix has other values",
        "shuffles later": "shuffling after join()",
    }.items():
        assert said in lab.worker(server, *argv(experiment), env={"ODD": odd}).fail()
        assert said in server.output
    lab.worker(server, *argv(experiment)).finish()
    server.finish()
    assert_same(cases.result(lab), experiment())


# Optimizers around others


class Around(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups


def test_a_wrapped_optimizer_and_private_training_are_named():
    model = Probe()
    around = Around(model.sgd())
    with pytest.raises(paramserver.Error, match=r"Around never ran Optimizer\.__init__.*parallel"):
        paramserver.join(model, around)
    with paramserver.join(model, around.inner) as run, pytest.warns(match="The Around around this optimizer"):
        list(run.steps(0))
    model.weight.grad_sample = None
    with pytest.raises(paramserver.Error, match="would not be private"):
        paramserver.join(model, around.inner)


def test_a_turn_that_keeps_its_gradient_for_the_next_is_not_told_to_skip():
    model = Probe()
    with pytest.raises(paramserver.Error, match="max_share") as error, paramserver.join(model, model.sgd()) as run:
        for _ in run.steps(2):
            model.backward(1)
    assert "skip" not in str(error.value)
