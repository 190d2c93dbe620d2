"""In `sync`, what crosses the batch ends as one process does: by an exchange, or with each batch on one worker."""

import os
import signal
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from paramserver.core import cutting
from paramserver.shares.following.exchange import alone
from paramserver.worker.loops.following import TurnFollower
from paramserver.worker.loops.loading import Turn
from tests.cases import Case, assert_matches_reference

WHOLE = "go whole to one worker"
CLASSES = torch.tensor([1.0, 2.0, 20.0], dtype=torch.float64)


class Normalized(Case):
    def make_model(self):
        first, second = nn.BatchNorm1d(8), nn.SyncBatchNorm(3, momentum=None)
        return nn.Sequential(nn.Linear(6, 8), first, nn.Tanh(), nn.Linear(8, 3), second).double()


class NormalizedWithAWeight(Normalized):
    """Some shares have no label."""

    def backward(self, batch):
        x, y = batch
        y = y.where(x[:, 5] < 0.3, -100)
        weight = CLASSES[y[y >= 0]].sum()
        loss = F.cross_entropy(self.model(x), y, weight=CLASSES)
        loss.backward()
        return {"loss": loss, "weight": weight}


class NormalizedAndCompiled(Normalized):
    def loss(self, x, y):
        self.compiled = getattr(self, "compiled", None) or torch.compile(self.model, backend="eager")
        return F.cross_entropy(self.compiled(x), y)


class ScaledByHand(Case):
    def loss(self, x, y):
        scores = self.model(x)
        picked = scores.log_softmax(1)[torch.arange(len(x)), y]
        return -picked.sum() / len(x) + 0.1 * scores.square().mean() + 0.01 * self.model[0].weight.square().sum()


def padded_and_mixed(samples):
    rows = pad_sequence([x[: 2 + int(x[0].abs() * 3)] for x, _ in samples])
    return torch.stack([y for _, y in samples]), rows + 0.3 * rows.roll(1, 1)


class Collated(Normalized):
    def make_loader(self):
        loader = super().make_loader()
        loader.collate_fn = padded_and_mixed
        return loader

    def loss(self, y, x):
        return super().loss(F.pad(x.T, (6 - len(x), 0)), y)


class Derivative(Case):
    def loss(self, x, y):
        [slope] = torch.autograd.grad(self.model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()


def objection_to(case_type):
    """Of the server, to what two uneven shares of one batch say."""
    case, turns = case_type(), []
    case.before_epoch(1)
    follower, batch = TurnFollower(case.model), next(iter(case.loader))
    for rows in (slice(3), slice(3, 8)):
        share = [each[rows].clone() for each in batch]
        follower.begin(Turn(share, len(share[0])), 3, alone, own_statistics=False)
        try:
            case.backward(share)
        finally:
            turns.append(follower.end(len(share[0])))
    return cutting.objection(turns)


@pytest.mark.parametrize("case", [Case, Normalized, ScaledByHand, Derivative])
def test_nothing_is_held_against_a_mean_however_it_is_written(case):
    assert objection_to(case) is None


def test_a_sequence_as_long_as_the_share_is_not_taken_for_its_samples():
    model = nn.GRU(2, 3)
    follower = TurnFollower(model)
    for length in (5, 4):
        x, y = torch.randn(length, 4, 2), torch.arange(4) % 3
        follower.begin(Turn([x, y], 4), 3, alone, own_statistics=False)
        F.cross_entropy(model(x.tanh())[0][-1], y).backward()
        assert follower.end(4).mixes is None


@pytest.mark.parametrize(
    ("case", "shares", "workers"),
    [(Normalized, "auto", 2), (Collated, "even", 3), (NormalizedWithAWeight, "even", 3)]
    + [
        pytest.param(each, "even", 3, marks=pytest.mark.slow)
        for each in (NormalizedAndCompiled, ScaledByHand, Derivative)
    ],
)
def test_shares_that_add_up_stay_shares(lab, case, shares, workers):
    output = lab.start("paramserver", "run", "--workers", workers, "--shares", shares, *case.argv()).finish()
    assert_matches_reference(lab, case)
    assert WHOLE not in output


class ClassWeights(Case):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y, weight=CLASSES)


class Summed(Case):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y, reduction="sum") / 12


class Contrastive(Normalized):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x) @ self.model(x.sin()).T, torch.arange(len(x)))


class CentredLater(Case):
    def before_epoch(self, epoch):
        self.epoch = epoch

    def loss(self, x, y):
        return F.cross_entropy(self.model(x - x.mean(0) if self.epoch else x), y)


class Checkpointed(Normalized):
    def loss(self, x, y):
        return F.cross_entropy(checkpoint(self.model, x, use_reentrant=False), y)


class Penalized(Normalized):
    def loss(self, x, y):
        scores = self.model(x.requires_grad_())
        [slope] = torch.autograd.grad((scores * x[:, :3].detach()).sum(), x, create_graph=True)
        return F.cross_entropy(scores, y) + slope.square().mean()


class PenaltyBySize(Case):
    def loss(self, x, y):
        return (F.cross_entropy(self.model(x), y, reduction="sum") + self.model[0].weight.square().sum()) / len(x)


class Codebook(Case):
    def make_model(self):
        model = super().make_model()
        model.register_buffer("counts", torch.zeros(3, dtype=torch.float64))
        return model

    def loss(self, x, y):
        self.model.counts.data.mul_(0.9).add_(F.one_hot(y, 3).sum(0), alpha=0.1)
        return F.cross_entropy(self.model(x) - self.model.counts, y)


class CountedByNumPy(Case):
    def loss(self, x, y):
        shift = torch.from_numpy(np.log1p(np.bincount(y.numpy(), minlength=3)))
        return F.cross_entropy(self.model(x) + shift, y)


NAMED = {
    ClassWeights: "weight=...",
    Summed: "`cross_entropy` (test_whole_batch.py, line",
    Contrastive: "`matmul` (test_whole_batch.py, line",
    CentredLater: "`sub` (test_whole_batch.py, line",
    Checkpointed: "checkpointing",
    Penalized: "differentiates twice",
    PenaltyBySize: "depends on the share",
    Codebook: "in a buffer",
    CountedByNumPy: "depends on the share",
}


@pytest.mark.parametrize("case", NAMED)
def test_what_does_not_add_up_is_named(case):
    assert NAMED[case] in objection_to(case)


@pytest.mark.parametrize(
    "case",
    [
        each if each in (Contrastive, PenaltyBySize, Codebook) else pytest.param(each, marks=pytest.mark.slow)
        for each in NAMED
    ],
)
def test_shares_that_do_not_add_up_are_found_before_they_count(lab, case):
    output = lab.start("paramserver", "run", "--workers", 2, "--shares", "even", *case.argv()).finish()
    assert_matches_reference(lab, case)
    [warning] = [line for line in output.splitlines() if WHOLE in line]
    assert NAMED[case] in warning and "paramserver.parallel(model)" in warning


class Strike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strike):
        ctx.strike = strike
        strike("forward")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.strike("backward")
        return gradient, None


class Struck(Normalized):
    """Between its two exchanges, once in each phase, a worker dies or stands still."""

    def strike(self, phase):
        for version, when, how in [(2, "forward", signal.SIGSTOP), (6, "backward", signal.SIGKILL)]:
            if self.run and self.run.version >= version and phase == when and self.share < self.batch_size:
                try:
                    Path(f"struck-{when}").touch(exist_ok=False)
                except FileExistsError:
                    continue
                os.kill(os.getpid(), how)

    def loss(self, x, y):
        self.share = len(x)
        return F.cross_entropy(self.model[3:](Strike.apply(self.model[:3](x), self.strike)), y)


def test_workers_that_are_lost_in_the_middle_of_an_exchange(lab):
    lab.start("paramserver", "run", "--workers", 4, *Struck.argv()).finish()
    assert_matches_reference(lab, Struck)
    assert len(list(lab.folder.glob("struck-*"))) == 2


class NormalizedInPieces(Normalized):
    samples, max_share = 48, 4


class OwnStatisticsInPieces(NormalizedInPieces):
    settings = MappingProxyType({"batch_norm": "share"})


class ClassWeightsInPieces(ClassWeights):
    max_share = 4


@pytest.mark.parametrize(
    "command", [["python"], pytest.param(["paramserver", "run", "--workers", 2], marks=pytest.mark.slow)]
)
def test_pieces_that_cannot_add_up_are_refused_with_a_remedy_that_runs(lab, command):
    for case, remedy in [(NormalizedInPieces, 'batch_norm="share"'), (ClassWeightsInPieces, "weight=...")]:
        process = lab.start(*command, *case.argv())
        assert process.wait() and remedy in process.output and "max_share" in process.output
    lab.start(*command, *OwnStatisticsInPieces.argv()).finish()
