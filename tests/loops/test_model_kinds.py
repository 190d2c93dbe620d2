"""Whatever real models do, a run ends on the weights of plain PyTorch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import paramserver
from paramserver.launch import context
from tests import cases
from tests.cases import Case, assert_matches_reference, reference
from tests.loops.models import Gan, Unfreezing
from tests.scripts import ALONE, Probe, join_case, play, train

REMARKS = ("Before you use the result", "not given to join")


class Branches(Case):
    """One head for every sample, one for a few that most shares lack, and one for none."""

    def make_model(self):
        model = nn.ModuleDict({name: nn.Linear(6, 3) for name in ("common", "rare", "unused")}).double()
        # A trial pass, which leaves gradients behind.
        model["unused"](torch.ones(6).double()).sum().backward()
        return model

    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=0.02, weight_decay=0.1)]

    def loss(self, x, y):
        logits, rare = self.model["common"](x), x[:, :1] > 1.3
        return F.cross_entropy(logits + rare * self.model["rare"](x) if rare.any() else logits, y)

    def after_epoch(self, epoch):
        state = self.optimizers[0].state
        assert self.model["unused"].weight not in state
        assert 0 < state[self.model["rare"].weight]["step"] < state[self.model["common"].weight]["step"]


class GradientPenalty(Case):
    def backward(self, batch):
        assert all(parameter.grad is None for parameter in self.model.parameters())
        x, y = batch[0].requires_grad_(), batch[1]
        logits = self.model(x)
        (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        loss = F.cross_entropy(logits, y) + slope.square().sum(1).mean()
        loss.backward(create_graph=True)
        return {"loss": loss}


class GanThatFreezes(Gan):
    """Each turn ends with the discriminator frozen."""

    def backward(self, batch):
        g, d, real = self.model["g"], self.model["d"].requires_grad_(), batch[0]
        fake = g(real[:, 3:]).repeat(1, 2)
        d_loss = F.softplus(-d(real)).mean() + F.softplus(d(fake.detach())).mean()
        d_loss.backward()
        F.softplus(-d.requires_grad_(False)(fake)).mean().backward()
        return {"loss": d_loss}


class GroupsAndTensorRates(Case):
    def make_optimizers(self):
        first, last = self.model[0], self.model[2]
        groups = [{"params": [first.weight], "weight_decay": 0.1}, {"params": [first.bias], "betas": (0.5, 0.9)}]
        rate = torch.tensor(0.02, dtype=torch.float64)
        return [torch.optim.AdamW(groups, lr=rate), torch.optim.RMSprop(last.parameters(), lr=0.01, momentum=0.5)]


class Tables(Case):
    """Twelve words, so that indices repeat within a share and between shares. The other rows are never used."""

    clip_norm, sparse = None, True

    def make_model(self):
        return nn.ModuleList(nn.Embedding(40, 3, sparse=self.sparse, padding_idx=0) for _ in range(4)).double()

    def make_optimizers(self):
        one, two, three, four = (list(table.parameters()) for table in self.model)
        sgd = [torch.optim.SGD(two, 0.5), torch.optim.SGD(three, 0.5, momentum=0.9)]
        return [torch.optim.SparseAdam(one, 0.05), *sgd, torch.optim.Adagrad(four, 0.1, lr_decay=0.01)]

    def make_dataset(self):
        words = torch.randint(12, (self.samples, 4))
        return TensorDataset(words, words[:, 0] % 3)

    def loss(self, words, y):
        return F.cross_entropy(sum(table(words).sum(1) for table in self.model), y)


class SparseTiedToDense(Tables):
    """The table's gradient is sparse in some shares and dense in others."""

    def make_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), 0.2)]

    def loss(self, words, y):
        loss, tied = super().loss(words, y), words[:, 0] == 1
        if tied.any():
            loss = loss + (F.linear(self.model[0](words[:, 1]), self.model[0].weight).logsumexp(1) * tied).mean()
        return loss


class Tied(Tables):
    sparse, clip_norm = False, 0.5
    make_optimizers = Case.make_optimizers

    def make_model(self):
        layers = {"words": nn.Embedding(12, 5), "lstm": nn.LSTM(5, 5, 2, batch_first=True), "head": nn.Linear(5, 12)}
        layers["head"].weight = layers["words"].weight
        return nn.ModuleDict(layers | {"same_head": layers["head"]}).double()

    def loss(self, words, y):
        return F.cross_entropy(self.model["head"](self.model["lstm"](self.model["words"](words))[0][:, -1]), y)


class ChannelsLastFused(Case):
    def make_model(self):
        layers = [nn.Conv2d(2, 4, 2, padding=1), nn.Tanh(), nn.Conv2d(4, 3, (2, 4)), nn.Flatten()]
        return nn.Sequential(nn.Unflatten(1, (2, 1, 3)), *layers).double().to(memory_format=torch.channels_last)

    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=0.02, fused=True)]


class Complex(cases.AdamW):
    def make_model(self):
        return nn.Linear(6, 3, dtype=torch.complex128)

    def loss(self, x, y):
        return F.cross_entropy(self.model(x * (1 + 2j)).abs(), y)


class Checkpointed(Case):
    def loss(self, x, y):
        hidden = checkpoint(self.model[:2], x, use_reentrant=False)
        twice = [checkpoint(self.model[2], hidden * scale, use_reentrant=True) for scale in (1, 2)]
        return F.cross_entropy(sum(twice), y)


class Parametrized(Case):
    """Spectral norm changes buffers in its forward pass."""

    def make_model(self):
        first, second, third = nn.Linear(6, 8).double(), nn.Linear(8, 8).double(), nn.Linear(8, 3).double()
        layers = [parametrizations.weight_norm(first), nn.Tanh(), parametrizations.spectral_norm(second)]
        return nn.Sequential(*layers, parametrizations.orthogonal(third))


class Pruned(Case):
    def make_model(self):
        model = super().make_model()
        prune.identity(model[0], "weight")
        return model

    def after_epoch(self, epoch):
        prune.l1_unstructured(self.model[0], "weight", 0.3, importance_scores=self.model[0].weight_orig.detach())


class MemoryBank(Case):
    """Each sample has a row of a buffer, which it reads and writes. Rows not yet written hold infinities."""

    def make_model(self):
        model = super().make_model()
        model.register_buffer("bank", torch.full((self.samples, 3), math.inf, dtype=torch.float64))
        model.register_buffer("unseen", torch.ones(self.samples, dtype=torch.bool))
        model.register_buffer("guess", torch.full((self.samples,), 9))
        return model

    def make_dataset(self):
        return TensorDataset(*super().make_dataset().tensors, torch.arange(self.samples))

    def loss(self, x, y, rows):
        model, logits = self.model, self.model(x)
        earlier = model.bank[rows].masked_fill(model.unseen[rows, None], 0)
        model.bank[rows], model.unseen[rows], model.guess[rows] = logits.detach(), False, logits.argmax(1)
        return F.cross_entropy(logits, y) + F.mse_loss(logits, earlier)


class Hooked(Case):
    """Hooks clip the gradient, clamp the weights, and keep a moving average that the loss uses as a target."""

    def make_model(self):
        net = super().make_model()
        average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.8)).requires_grad_(False)
        return nn.ModuleDict({"net": net, "average": average})

    def make_optimizers(self):
        net = self.model["net"]
        optimizer = torch.optim.SGD(net.parameters(), lr=0.5, momentum=0.5)
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(net.parameters(), 0.05))
        optimizer.register_step_post_hook(lambda *_: net[2].weight.data.clamp_(-0.1, 0.1))
        optimizer.register_step_post_hook(lambda *_: self.model["average"].update_parameters(net))
        return [optimizer]

    def loss(self, x, y):
        logits = self.model["net"](x)
        return F.cross_entropy(logits, y) + F.mse_loss(logits, self.model["average"](x))


class PerturbsAndRestores(Case):
    def backward(self, batch):
        weight = self.model[0].weight.detach()
        kept = weight.clone()
        weight.add_(0.1)
        report = super().backward(batch)
        weight.copy_(kept)
        return report


EXACT = [
    Branches,
    GradientPenalty,
    Gan,
    GanThatFreezes,
    GroupsAndTensorRates,
    Tables,
    SparseTiedToDense,
    Tied,
    ChannelsLastFused,
    Complex,
    Checkpointed,
    Parametrized,
    Pruned,
    MemoryBank,
    Hooked,
    PerturbsAndRestores,
    Unfreezing,
]


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph", "ignore:Sparse invariant checks")
@pytest.mark.parametrize("workers", [ALONE, 2])
@pytest.mark.parametrize("case", EXACT)
def test_it_matches_plain_pytorch_with_no_false_alarm(lab, case, workers):
    train(lab, case, workers)
    assert_matches_reference(lab, case)
    if workers:
        assert not [warning for warning in REMARKS if warning in lab.processes[0].output]


class ClippedTables(Tables):
    clip_norm = 0.1

    def make_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), 0.5)]


class ClippedDenseTables(ClippedTables):
    sparse = False


def test_sparse_gradients_are_clipped_as_dense_ones_would_be(lab):
    train(lab, ClippedTables)
    assert_matches_reference(lab, ClippedDenseTables)


def compiled_on_workers():
    case = Case()
    plain = case.model
    if context.current.flags["role"] == "worker":
        case.model = torch.compile(plain, backend="eager", dynamic=True)
    run = join_case(case)
    for _ in run.epochs(case.epochs):
        for batch in run.batches(case.loader):
            run.step(**case.backward(batch))
    return plain.state_dict()


def test_a_compiled_worker_trains_a_plain_servers_model(lab):
    weights = play(lab, compiled_on_workers, workers=1)
    torch.testing.assert_close(weights, reference(Case)["weights"], rtol=0, atol=1e-9)


def one_head_on_one_worker():
    model = nn.ModuleDict({"both": Probe(), "one": Probe(), "neither": Probe()})
    model["neither"].weight.data.fill_(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9, weight_decay=0.5)
    run = paramserver.join(model, optimizer)
    for _ in run.batches([torch.zeros(3 if run.worker_id else 1)], own_data=True):
        model["both"].backward(1)
        run.step(0 if run.worker_id else model["one"].backward(1))
    assert model["neither"].weight not in optimizer.state
    return {name: head.values() for name, head in model.items()}


def test_a_head_that_one_worker_uses_is_divided_by_all_the_samples(lab):
    assert play(lab, one_head_on_one_worker) == {"both": -1, "one": -1 / 4, "neither": 1}


# Changes between epochs


class UnfreezingWithAHandOver(Unfreezing):
    """The first worker leaves before epoch 2, so its successor never runs the code that unfreezes."""

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        if self.run and epoch == 2 and not self.run.is_server and self.run.worker_id == 0:
            raise SystemExit(0)

    def make_optimizers(self):
        self.model[0].requires_grad_(False)
        return [torch.optim.SGD([weight], lr=0.1) for weight in self.model[2].parameters()]


@pytest.mark.parametrize("mode", ["sync", "hogwild"])
def test_a_late_worker_trains_what_was_unfrozen_before_it_came(lab, mode):
    command = UnfreezingWithAHandOver.argv()
    server = lab.server(*command, options=["--mode", mode])
    lab.worker(server, *command).finish()
    lab.worker(server, *command).finish()
    server.finish()
    assert_matches_reference(lab, UnfreezingWithAHandOver)


class HalfOfUnfreezing(Unfreezing):
    epochs = 2


def test_a_resumed_run_trains_what_was_unfrozen_before_it_stopped(lab):
    for case in (HalfOfUnfreezing, Unfreezing):
        train(lab, case, workers=1, options=["--run-dir", "run"])
    assert_matches_reference(lab, Unfreezing)


def test_in_local_mode_hooks_keep_their_clamp_and_their_average(lab):
    train(lab, Hooked, options=["--mode", "local", "--local-steps", 2])
    weights, start = cases.result(lab)["weights"], Hooked().model.state_dict()
    assert weights["net.2.weight"].abs().max() <= 0.1 + 1e-12 < start["net.2.weight"].abs().max()
    assert weights["average.module.2.weight"].abs().max() <= 0.1 + 1e-12
    assert weights["average.n_averaged"] > 3


# Refused at join


def test_a_lazy_layer_trains_once_it_has_had_a_forward_pass():
    model = nn.Sequential(nn.LazyLinear(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with pytest.raises(paramserver.Error, match=r"0\.bias belongs to a lazy layer.*one forward pass"):
        paramserver.join(model, optimizer)
    before = model(torch.ones(2)).item()
    with paramserver.join(model, optimizer) as run:
        for _ in run.steps(1):
            (loss := model(torch.ones(2))).backward()
            run.step(loss)
    assert model(torch.ones(2)).item() == pytest.approx(before - 3)
