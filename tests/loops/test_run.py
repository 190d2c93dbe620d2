"""Everything that a script can call, in a real run and alone."""

import os
import random
import warnings
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import paramserver
from tests.cases import Case, assert_matches_reference, reference
from tests.scripts import ALONE, Probe, argv, everywhere, join_case, note, notes, play, refusal, train


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


class Plain:
    """What `Run` stands for, in plain PyTorch, so that a script can be its own reference."""

    is_server, version = True, 0

    def __init__(self, case):
        self.case = case

    def epochs(self, n):
        return count() if n is None else range(n)

    def batches(self, source, limit=None):
        self.total = self.weight = 0
        for batch in islice(source, limit):
            self.samples = len(batch[0])
            yield batch

    def steps(self, k):
        self.total, self.weight, self.samples = 0, 0, 1
        return range(k)

    def step(self, loss):
        case = self.case
        torch.nn.utils.clip_grad_norm_(case.model.parameters(), case.clip_norm)
        case.optimizers[0].step()
        case.model.zero_grad()
        if case.scheduler:
            case.scheduler.step()
        self.version += 1
        self.total, self.weight = self.total + loss.item() * self.samples, self.weight + self.samples
        self.loss = self.total / self.weight


# Loops


def many_loops(plain=False):
    case, history = Case(), []
    run = Plain(case) if plain else join_case(case)
    whole = case.loader.dataset.tensors

    def work(turns, batch=None):
        for turn in turns:
            run.step(**case.backward(batch or turn))
        history.append((run.version, run.loss))

    work(run.steps(2), whole)
    for _ in run.epochs(2):
        work(run.batches(case.loader, limit=2))
        work(run.steps(1), whole)
        work(run.batches(case.loader, limit=100))
    work(run.batches(case.loader))
    for epoch in run.epochs(None):
        work(run.batches(DataLoader(case.loader.dataset, 10 + epoch, shuffle=True, drop_last=True)))
        if run.is_server and epoch == 1:
            break
    note("finished", os.getpid())
    return history, case.model.state_dict()


@everywhere
def test_loops_in_and_beside_epochs_with_limits_and_an_early_stop(lab, workers):
    ours = play(lab, many_loops, workers=workers)
    assert notes(lab, "finished") == [lab.processes[0].pid if workers else os.getpid()]
    assert_same(ours, play(lab, many_loops, True, workers=ALONE))


def empty_loops():
    model = Probe()
    run = paramserver.join(model, model.sgd())
    assert not list(run.epochs(0))
    for _ in run.epochs(2):
        for source in (run.steps(0), run.batches([]), run.batches(range(5), limit=0), run.batches([], own_data=True)):
            assert not list(source)
    return run.version, str(run.loss), run.metrics


@everywhere
def test_empty_loops_end_at_once(lab, workers):
    assert play(lab, empty_loops, workers=workers) == (0, "nan", {})


def sequence():
    model = Probe(7)
    run = paramserver.join(model, model.sgd())
    items = [{"place": place} for place in range(7)]
    for item in run.batches(items):
        run.step(model.count(item["place"]))
    first = run.version, model.values()
    for place in run.batches(range(7), limit=2):
        run.step(model.count(place))
    return first, run.version - first[0]


@pytest.mark.parametrize(("workers", "expected"), [(ALONE, (7, [1] * 7)), (2, (4, [0.5] * 6 + [1]))])
def test_an_update_takes_one_item_of_a_sequence_for_each_worker(lab, workers, expected):
    assert play(lab, sequence, workers=workers) == (expected, 2)


def stream_across_epochs():
    model = Probe()
    run = paramserver.join(model, model.sgd())
    stream = ((number, model.values()) for number in count())
    for _ in run.epochs(3):
        for number, weight_seen in run.batches(stream, own_data=True, limit=2):
            assert weight_seen == model.values()
            run.step(model.backward(-(10.0**number)))
    return model.values()


@everywhere
def test_a_generator_loses_no_item_to_a_limit_and_sees_current_weights(lab, workers):
    assert play(lab, stream_across_epochs, workers=workers) == 111111


def skipping():
    model = Probe(8)
    optimizer = model.sgd()
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    run = paramserver.join(model, optimizer, step_scheduler=scheduler)
    for samples in run.batches(DataLoader(range(8), 2), max_share=1):
        model.count(samples)
        if samples in (1, 2):
            run.skip()
            continue
        odd = {"odd": samples} if samples % 2 else {}
        run.step(samples.double(), weight=0 if samples == 3 else samples + 1, one=np.float32(1), **odd)
    return run.version, model.values(), run.loss, run.metrics


@everywhere
def test_skips_and_weights_decide_what_counts_in_updates_and_metrics(lab, workers):
    version, values, loss, metrics = play(lab, skipping, workers=workers)
    assert version == 3
    assert values == pytest.approx([1, 0, 0, 0, 5 / 11 / 2, 6 / 11 / 2, 7 / 15 / 4, 8 / 15 / 4])
    assert loss == pytest.approx((4 * 5 + 5 * 6 + 6 * 7 + 7 * 8) / 27)
    assert metrics == pytest.approx({"one": 1, "odd": (5 * 6 + 7 * 8) / 14})


def losses_everywhere():
    model = Probe()
    run = paramserver.join(model, model.sgd())
    for epoch in run.epochs(2):
        for _ in run.batches([0], own_data=True):
            run.step(epoch + run.worker_id, who=run.worker_id)
        note("standings", [run.version, run.loss, run.metrics])
    return True


def test_workers_see_the_runs_loss_too(lab):
    play(lab, losses_everywhere)
    assert sorted(notes(lab, "standings"), key=str) == [[1, 0.5, {"who": 0.5}]] * 3 + [[2, 1.5, {"who": 0.5}]] * 3


# Between loops


class Edited(Case):
    """Every machine shrinks a weight, and the server alone makes edits of each other kind."""

    def make_model(self):
        model = super().make_model()
        model.register_buffer("temperature", torch.ones((), dtype=torch.float64))
        model[0].bias.requires_grad_(False)
        return model

    def loss(self, x, y):
        return super().loss(x * self.model.temperature, y)

    def before_epoch(self, epoch):
        self.model[0].weight.data.mul_(0.9)

    def after_epoch(self, epoch):
        self.model.temperature = self.model.temperature * 2
        self.model[0].bias.data.add_(0.5)
        self.model[2].weight.data = self.model[2].weight.data.flip(0)
        self.optimizers[0].param_groups[0]["weight_decay"] *= 2


@pytest.mark.parametrize(("workers", "mode"), [(ALONE, "sync"), (2, "sync"), (1, "async"), (1, "hogwild")])
def test_edits_between_loops_count_once(lab, workers, mode):
    train(lab, Edited, workers, options=["--mode", mode])
    assert_matches_reference(lab, Edited)


def per_epoch_schedulers(plain=False):
    case = Case()
    case.scheduler, optimizer = None, case.optimizers[0]
    everywhere = lr_scheduler.StepLR(optimizer, 1, 0.7)
    on_the_server = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
    run = Plain(case) if plain else join_case(case, state={"one": everywhere, "other": on_the_server})
    with warnings.catch_warnings(action="error"):
        for _ in run.epochs(4):
            for batch in run.batches(case.loader):
                run.step(**case.backward(batch))
            everywhere.step()
            if run.is_server:
                on_the_server.step(run.loss)
    return optimizer.param_groups[0]["lr"], case.model.state_dict()


@everywhere
def test_per_epoch_schedulers_are_plain_python(lab, workers):
    rate, weights = play(lab, per_epoch_schedulers, workers=workers)
    assert rate < 0.1 * 0.7**4 / 2
    assert_same((rate, weights), per_epoch_schedulers(plain=True))


@pytest.mark.parametrize("kind", [lr_scheduler.ConstantLR, lr_scheduler.ReduceLROnPlateau])
def test_a_scheduler_that_join_was_not_given_draws_a_warning(kind):
    model = Probe()
    scheduler = kind(model.sgd())
    with paramserver.join(model, scheduler.optimizer) as run, pytest.warns(match=f"The {kind.__name__}") as caught:
        list(run.steps(0))
    assert caught[0].filename == __file__


def breaking_worker():
    case = Case()
    run = join_case(case)
    for _ in run.epochs(case.epochs):
        for batch in run.batches(case.loader):
            if run.worker_id == 1:
                break
            run.step(**case.backward(batch))
    note("finished", run.is_server)
    return case.model.state_dict()


def test_a_worker_that_breaks_leaves_and_its_share_is_not_lost(lab):
    assert_same(play(lab, breaking_worker), reference(Case)["weights"])
    assert notes(lab, "finished") == [True]


def stopping_everywhere():
    model = Probe()
    run = paramserver.join(model, model.sgd())
    for _ in run.epochs(None):
        for _ in run.steps(1):
            run.step(model.backward(1))
        if run.version >= 2:
            break
    return model.values() if run.is_server else None


def test_a_worker_that_breaks_out_of_the_last_loop_is_warned_about_what_follows(lab):
    assert play(lab, stopping_everywhere, workers=1) == -2
    assert "if run.is_server" in lab.processes[1].output


def seeds():
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    model = Probe()
    run = paramserver.join(model, model.sgd())
    if not run.is_server:
        note("draws", [run.worker_id, run.seed, torch.rand(()).item(), np.random.rand(), random.random()])
    for _ in run.steps(1):
        run.skip()
    return run.worker_id, torch.rand(()).item()


def test_each_worker_is_reseeded_and_the_server_is_not(lab):
    assert play(lab, seeds) == (0, torch.rand((), generator=torch.Generator().manual_seed(1)).item())
    first, second = sorted(notes(lab, "draws"))
    assert (first[0], second[0]) == (0, 1)
    assert all(one != other for one, other in zip(first, second, strict=True))


# Misuse


class AsyncPolicy(IterableDataset):
    def __iter__(self):
        return iter(range(3))


def in_a_turn(action):
    def misuse(run, model, optimizer):
        for _ in run.steps(2):
            action(run, model)

    return misuse


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run, model, optimizer: optimizer.step(), r"Call run.step\(loss\) in place"),
        (lambda run, *_: run.step(0), "belong inside a loop"),
        (lambda run, *_: run.skip(), "belong inside a loop"),
        (lambda run, *_: run.epochs(-1), "whole number"),
        (lambda run, *_: run.steps(1e3), "whole number"),
        (lambda run, *_: [list(run.epochs(1)) for _ in run.epochs(1)], "cannot be inside another"),
        (lambda run, *_: run.batches(5), "needs a DataLoader or a sequence"),
        (lambda run, *_: run.batches(iter([])), "own_data=True"),
        (lambda run, *_: run.batches(DataLoader(AsyncPolicy())), "own_data=True"),
        (lambda run, *_: run.batches([1], max_share=2), "go whole"),
        (lambda run, *_: run.batches(DataLoader([1]), max_share=0), "max_share needs"),
        (lambda run, *_: run.batches(DataLoader([1], sampler=DistributedSampler([1], 2, 0))), "use shuffle=True"),
        (lambda run, *_: next(run.batches(DataLoader([1], sampler=[0.5]))), "index of type float"),
        (lambda run, *_: run.close() or next(run.steps(1)), "is closed"),
        (in_a_turn(lambda run, model: None), "ended without run.step"),
        (in_a_turn(lambda run, model: run.step(0) or run.step(0)), r"backward\(inputs="),
        (in_a_turn(lambda run, model: next(run.steps(1))), "cannot begin inside"),
        (in_a_turn(lambda run, model: run.step(model.weight.sum())), r"Call loss.backward\(\)"),
        (in_a_turn(lambda run, model: run.step(torch.ones(3))), r"loss must be one real number.*\(3,\)"),
        (in_a_turn(lambda run, model: run.step(0, name="1")), "name must be one real number"),
        (in_a_turn(lambda run, model: run.step(0, weight=-1)), "number of samples or tokens"),
        (in_a_turn(lambda run, model: run.step(float("nan"))), "NaN or Inf in the loss"),
    ],
)
def test_misuse_is_named(misuse, message):
    model = Probe()
    optimizer = model.sgd()
    with pytest.raises(paramserver.Error, match=message), paramserver.join(model, optimizer) as run:
        misuse(run, model, optimizer)


def test_bad_arguments_to_join_are_named():
    model = Probe()
    optimizer = model.sgd()
    for changes, message in [
        ({"model": [model]}, "nn.ModuleDict"),
        ({"optimizer": []}, "needs an optimizer"),
        ({"optimizer": "adam"}, "needs a torch optimizer"),
        ({"clip_norm": 0}, "above 0"),
        ({"state": []}, "must be a dict"),
        ({"step_scheduler": print}, "must be a learning-rate scheduler"),
        ({"step_scheduler": lr_scheduler.ReduceLROnPlateau(optimizer)}, "needs a metric"),
        ({"step_scheduler": lr_scheduler.ConstantLR(model.sgd())}, "not given to join"),
        ({"clipnorm": 1}, "Did you mean 'clip_norm'"),
    ]:
        with pytest.raises(paramserver.Error, match=message):
            paramserver.join(**{"model": model, "optimizer": optimizer} | changes)
    optimizer.step()


def mistaken(mistake):
    model = Probe()
    optimizer = model.sgd()
    run = paramserver.join(model, optimizer)
    for _ in run.epochs(2):
        for _ in run.steps(1):
            optimizer.step() if mistake == "step" else run.skip()
        if run.is_server:
            list(run.steps(1))


@pytest.mark.parametrize(("mistake", "message"), [("step", "Call run.step(loss)"), ("loop", "make the same calls")])
def test_misuse_on_a_worker_is_named_without_a_traceback(lab, mistake, message):
    assert message in refusal(lab, *argv(mistaken, mistake))


def test_a_mistake_that_every_worker_makes_is_the_servers_exit_status_too(lab):
    command = lab.start("paramserver", "run", *argv(mistaken, "step"))
    assert "failed in the same way" in command.fail()
    assert command.wait() == 2


# Without the command line


def test_leaving_the_with_block_gives_the_optimizer_back():
    model = Probe()
    optimizer = model.sgd()
    with paramserver.join(model, optimizer) as run:
        for _ in run.steps(5):
            run.step(model.backward(1))
            if run.version == 2:
                break
    model.backward(1)
    optimizer.step()
    assert model.values() == -3
