"""What an update means: whose samples count, how they are weighted, and what never reaches the weights."""

import math
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import paramserver
from tests.cases import Case, assert_matches_reference, reference
from tests.scripts import ALONE, Probe, join_case, note, notes, play, train

SHARDS = [[[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11], [12]], [[13, 14], [15, 16], [17]], []]


def uneven_shards():
    model = Probe(18)
    run = paramserver.join(model, model.sgd())
    for _ in run.epochs(2):
        for samples in run.batches(map(torch.tensor, SHARDS[run.worker_id]), own_data=True):
            run.step(model.count(samples))
    return run.version, model.values()


def test_workers_with_5_3_and_0_batches_take_five_steps_weighted_by_size(lab):
    expected = [0.0] * 18
    for step in range(5):
        samples = [sample for shard in SHARDS for batch in shard[step : step + 1] for sample in batch]
        for sample in samples:
            expected[sample] = 2 / len(samples)
    assert play(lab, uneven_shards, workers=3) == (10, pytest.approx(expected, abs=1e-12))


def one_update(gradients, weights, clip_norm):
    model = Probe()
    run = paramserver.join(model, model.sgd(), clip_norm=clip_norm)
    for _ in run.batches([float(gradients[run.worker_id])], own_data=True):
        model.backward(gradient := float(gradients[run.worker_id]))
        run.step(gradient, weight=torch.tensor(weights[run.worker_id]))
    return -model.values(), run.loss


def test_gradients_are_averaged_by_tokens_and_a_worker_with_none_adds_nothing(lab):
    assert play(lab, one_update, [10, 0, "nan"], [1, 9, 0], None, workers=3) == pytest.approx((1, 1), abs=1e-12)


def test_clipping_applies_to_the_average(lab):
    assert play(lab, one_update, [10, -8], [1, 1], 2) == (1, 1)


class Tokens(Case):
    """Each sample has from none to three tokens that count, and accumulates in pieces."""

    epochs, samples, batch_size, max_share = 2, 30, 7, 3

    def backward(self, batch):
        counts = batch[0][:, :3] > -0.5
        loss = (self.model(batch[0]) - batch[0][:, 3:]).square()[counts].mean()
        loss.backward()
        return {"loss": loss, "weight": counts.sum()}


@pytest.mark.parametrize("workers", [ALONE, 3])
def test_a_token_mean_accumulated_in_pieces_matches_plain_pytorch(lab, workers):
    train(lab, Tokens, workers)
    assert_matches_reference(lab, Tokens)


def halving_rates(meddle):
    model = Probe(10)
    optimizer = model.sgd()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run = paramserver.join(model, optimizer, step_scheduler=scheduler)
    for step in run.steps(10):
        assert optimizer.param_groups[0]["lr"] == 0.5**step
        run.step(model.count(step))
        if meddle:
            scheduler.step()
    return model.values()


@pytest.mark.parametrize(("workers", "meddle"), [(ALONE, False), (1, False), (3, False), (2, True)])
def test_the_schedule_counts_updates_and_a_workers_own_change_is_flagged(lab, workers, meddle):
    assert play(lab, halving_rates, meddle, workers=workers) == [0.5**step for step in range(10)]
    if workers:
        assert lab.processes[0].output.count("do not step it yourself") == 2 * meddle


def test_alone_a_schedule_stepped_twice_is_refused(lab):
    with pytest.raises(paramserver.Error, match=r"Drop scheduler\.step"):
        model = Probe()
        optimizer = model.sgd()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        with paramserver.join(model, optimizer, step_scheduler=scheduler) as run:
            for _ in run.steps(3):
                run.step(model.backward(1))
                scheduler.step()


def dropout(attempt):
    torch.manual_seed(7)
    model = nn.Linear(4, 1).double()
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), lr=0))
    for _ in run.batches([0], own_data=True):
        note(f"masks{attempt}", [run.worker_id, F.dropout(torch.ones(64)).tolist(), model.weight.tolist()])
        run.step(0)
    for epoch in run.epochs(2):
        for sample in run.batches(DataLoader(range(20), 1, shuffle=True)):
            note(f"order{attempt}", [epoch, run.version, sample.item()])
            run.step(0)
    return model.weight.tolist()


def test_one_seed_gives_each_worker_its_own_masks_and_each_epoch_its_own_order(lab):
    weights = [play(lab, dropout, attempt) for attempt in range(2)]
    masks = [sorted(notes(lab, f"masks{attempt}")) for attempt in range(2)]
    assert masks[0] == masks[1]
    assert masks[0][0][1] != masks[0][1][1]
    assert masks[0][0][2] == masks[0][1][2] == weights[0] == weights[1]
    orders = [[sample for *_, sample in sorted(set(map(tuple, notes(lab, f"order{n}"))))] for n in range(2)]
    assert orders[0] == orders[1]
    assert orders[0][:20] != orders[0][20:]
    assert sorted(orders[0][:20]) == sorted(orders[0][20:]) == list(range(20))


def poisoned():
    model = Probe(2)
    model.register_buffer("statistic", torch.zeros(2))
    run = paramserver.join(model, model.sgd(momentum=0.5))
    faults = iter(["nan", "inf", "buffer"] if run.worker_id else [])
    for _ in run.steps(6):
        fault = next(faults, None)
        # The sound half of a bad push must not count either.
        model.backward(torch.tensor([1000, float(fault.replace("buffer", "1"))]) if fault else 1)
        model.statistic[0] = math.nan if fault == "buffer" else 1000 if fault else 1
        run.step(1000 if fault else 1)
    return run.loss


def test_a_push_with_nan_or_inf_is_refused_whole_and_attributed(lab):
    assert play(lab, poisoned, options=["--run-dir", "run"]) == 1
    refused = [line for line in lab.processes[0].output.splitlines() if "was refused" in line]
    assert ["worker 1" in line for line in refused] == [True] * 3
    assert ["gradient of weight" in line for line in refused] == [True, True, False]
    assert "the buffer statistic" in refused[2]
    saved = torch.load(lab.folder / "run" / "checkpoint.pt")
    momenta = [2 - 0.5**step for step in range(6)]
    assert saved["model"]["weight"].tolist() == [-sum(momenta)] * 2
    assert saved["model"]["statistic"].tolist() == [1, 0]
    assert saved["optimizers"][0]["state_dict"]["state"][0]["momentum_buffer"].tolist() == [momenta[-1]] * 2


class Classifier(Case):
    epochs, samples, batch_size, width, clip_norm = 4, 1280, 64, 32, None

    def make_scheduler(self):
        return None

    def make_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)]

    def accuracy(self, weights):
        self.model.load_state_dict(weights)
        x, y = self.make_dataset().tensors
        return (self.model(x).argmax(1) == y).double().mean().item()


def one_slow_worker():
    case = Classifier()
    run = join_case(case)
    for _ in run.epochs(case.epochs):
        for batch in run.batches(case.loader):
            # Stands for computing.
            time.sleep(0.02 if run.worker_id == 0 else 0.002)
            run.step(**case.backward(batch))
    return case.model.state_dict(), run._status()["workers"]


def test_async_with_eight_workers_and_a_straggler_is_within_three_points_of_one_process(lab):
    weights, workers = play(lab, one_slow_worker, workers=8, options=["--mode", "async"])
    plain = Classifier().accuracy(reference(Classifier)["weights"])
    assert Classifier().accuracy(weights) > plain - 0.03 > 0.9
    assert sum(worker["samples"] for worker in workers) == Classifier.epochs * Classifier.samples
    assert max(worker["staleness_max"] for worker in workers) >= 1


def adding_one():
    model = nn.ModuleList(Probe(20_000) for _ in range(3))
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), lr=1))
    for _ in run.epochs(None):
        for _ in run.steps(15):
            for _ in range(2):
                held = torch.cat([probe.weight for probe in model])
                assert held.min() == held.max()
                note(f"held{run.worker_id}", held[0].item())
                time.sleep(0.002)
            run.step(sum(probe.backward(-1) for probe in model))
        if run.is_server and min(worker["pushes"] for worker in run._status()["workers"]) >= 2:
            break
    assert all((probe.weight == run.version).all() for probe in model)
    return run.version


@pytest.mark.parametrize("remote", [False, True])
def test_a_pull_holds_one_version_which_stays_for_the_whole_turn(lab, lan, remote):
    network = lan(3) if remote else None
    if remote:
        network.hosts[2].rate("50mbit")
    assert play(lab, adding_one, options=["--mode", "async"], lan=network) >= 15
    for worker in range(2):
        held = notes(lab, f"held{worker}")
        assert held[::2] == held[1::2]
        assert held[0] < held[-1]
