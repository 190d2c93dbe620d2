"""Whatever real models do, a run either ends on the weights of plain PyTorch or says what to change."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import paramserver
from paramserver.launch import context
from paramserver.monitor import console
from paramserver.protocol.tensors import buckets
from paramserver.settings import MODES
from tests import cases
from tests.cases import Case, assert_matches_reference, reference
from tests.scripts import ALONE, Probe, argv, join_case, note, notes, play, refusal, train

REMARKS = ("gradient of", "optimizer's settings", "not in the model", "not given to join")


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


class Gan(Case):
    def make_model(self):
        return nn.ModuleDict({"g": nn.Linear(3, 3), "d": super().make_model()}).double()

    def make_optimizers(self):
        return [
            torch.optim.Adam(self.model["g"].parameters(), 0.01),
            torch.optim.SGD(self.model["d"].parameters(), 0.1),
        ]

    def backward(self, batch):
        g, d, real = self.model["g"], self.model["d"], batch[0]
        fake = d(g(real[:, 3:]).repeat(1, 2))
        d_loss, g_loss = F.softplus(-d(real)).mean() + F.softplus(fake).mean(), F.softplus(-fake).mean()
        d_loss.backward(inputs=list(d.parameters()), retain_graph=True)
        g_loss.backward(inputs=list(g.parameters()))
        return {"loss": d_loss, "g_loss": g_loss}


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


class Unfreezing(Case):
    """The first layer starts frozen and outside the optimizer. In the last epoch the last bias is frozen."""

    epochs = 4

    def make_optimizers(self):
        self.model[0].requires_grad_(False)
        return [torch.optim.SGD([weight], lr=0.1, momentum=0.9) for weight in self.model[2].parameters()]

    def before_epoch(self, epoch):
        if epoch == 1:
            self.optimizers[0].add_param_group({"params": self.model[0].requires_grad_().parameters(), "lr": 0.03})
        if epoch == 3:
            self.model[2].bias.requires_grad_(False)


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
        assert not [remark for remark in REMARKS if remark in lab.processes[0].output]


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


# Bytes


def large_tables(steps):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Embedding(20_000, 8, sparse=True) for _ in range(3)).double()
    start = copy.deepcopy(model)
    kinds = (torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad)
    run = paramserver.join(
        model, [kind(list(table.parameters()), lr=0.1) for kind, table in zip(kinds, model, strict=True)]
    )
    for _ in run.epochs(2):
        for _ in run.steps(steps):
            loss = sum(table(torch.randint(1000, (10,))).square().mean() for table in model)
            loss.backward()
            run.step(loss)
    for table, before in zip(model, start, strict=True):
        assert torch.equal(table.weight[1000:], before.weight[1000:])
        assert not torch.equal(table.weight, before.weight)
    return sum(table.weight.nbytes for table in model)


@pytest.mark.parametrize(("mode", "steps"), [("sync", 10), ("async", 10), ("local", 100)])
def test_a_tables_bytes_follow_the_rows_touched(lab, lan, mode, steps):
    network = lan(3)
    size = play(lab, large_tables, steps, lan=network, options=["--mode", mode])
    for host in network.hosts[1:]:
        sent, received = host.bytes()
        assert sent < 0.15 * size
        assert size < received < 1.3 * size


def frozen_backbone(same_on_workers):
    if same_on_workers:
        torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(400, 400).requires_grad_(False), nn.Linear(400, 1)).double()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_step_post_hook(lambda *_: None)
    run = paramserver.join(model, optimizer)
    for _ in run.epochs(3):
        for _ in run.steps(3):
            note("backbones", model[0].weight.sum().item())
            loss = model(torch.ones(400).double()).square().mean()
            loss.backward()
            run.step(loss)
        # An edit on the worker must not cost it the backbone again.
        model[1].bias.data.zero_()
    return model[0].weight


@pytest.mark.parametrize(("same_on_workers", "copies"), [(True, 0), (False, 1)])
def test_frozen_weights_travel_at_most_once(lab, lan, same_on_workers, copies):
    network = lan(2)
    backbone = play(lab, frozen_backbone, same_on_workers, workers=1, lan=network)
    assert set(notes(lab, "backbones")) == {backbone.sum().item()}
    assert [count // backbone.nbytes for count in network.hosts[1].bytes()] == [0, copies]


def mixed_model():
    torch.manual_seed(0)
    sizes = {torch.bfloat16: 100_000, torch.float16: 100_000, torch.float32: 100}
    model = nn.Module()
    model.weights = nn.ParameterList(torch.randn(size).to(dtype) for dtype, size in sizes.items())
    model.table = nn.Embedding(10, 4, sparse=True, dtype=torch.float16)
    return model, torch.optim.SGD(model.parameters(), lr=0.25)


def mixed_loss(model):
    return sum(weight.float().square().sum() for weight in [*model.weights, model.table(torch.tensor([1, 1, 2]))]) / 2


def mixed_precisions():
    model, optimizer = mixed_model()
    run = paramserver.join(model, optimizer)
    for _ in run.steps(3):
        (loss := mixed_loss(model)).backward()
        run.step(loss)
    return model.state_dict()


def test_half_precisions_travel_exactly_in_two_bytes(lab, lan):
    model, optimizer = mixed_model()
    for _ in range(3):
        optimizer.zero_grad()
        mixed_loss(model).backward()
        model.table.weight.grad = model.table.weight.grad.coalesce()
        optimizer.step()
    network = lan(3)
    torch.testing.assert_close(play(lab, mixed_precisions, lan=network), model.state_dict(), rtol=0, atol=0)
    assert max(network.hosts[1].bytes()) < 3 * 200_000 * 2 * 1.25


class Autocast(Case):
    def make_model(self):
        return super().make_model().float()

    def loss(self, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(self.model(x.float()), y)


def test_autocast_with_one_worker_rounds_as_plain_pytorch_does(lab):
    train(lab, Autocast, workers=1)
    assert_matches_reference(lab, Autocast, tolerance=1e-6)


def one_tensor(elements):
    model = Probe()
    model.table = nn.Parameter(torch.zeros(elements, dtype=torch.int32), requires_grad=False)
    run = paramserver.join(model, model.sgd(), timeout=120)
    if run.is_server:
        torch.arange(elements, out=model.table.data)
    for _ in run.steps(1):
        pieces = enumerate(model.table.split(1 << 20))
        intact = all(
            torch.equal(piece, torch.arange(len(piece), dtype=piece.dtype) + (at << 20)) for at, piece in pieces
        )
        run.step(model.backward(0), intact=intact, last=model.table[-1])
    return run.metrics


@pytest.mark.parametrize(
    "elements", [3_000_001, pytest.param(540_000_000, marks=[pytest.mark.slow, pytest.mark.timeout(700)])]
)
def test_a_tensor_far_larger_than_a_frame_arrives_intact(lab, lan, elements):
    metrics = play(lab, one_tensor, elements, workers=1, lan=lan(2), timeout=600)
    assert metrics == {"intact": 1, "last": elements - 1}


# Buffers


def batch_norm():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=0.3), nn.Linear(4, 2)).double()
    x = torch.randn(512, 4, dtype=torch.float64) + 5
    y = (x[:, 0] > 5).long()
    run = paramserver.join(model, torch.optim.Adam(model.parameters(), lr=0.05), local_steps=4)
    for _ in run.epochs(10):
        for inputs, labels in run.batches(DataLoader(TensorDataset(x, y), 128, shuffle=True)):
            (loss := F.cross_entropy(model(inputs), labels)).backward()
            run.step(loss)
    return model.state_dict(), (model.eval()(x).argmax(1) == y).double().mean()


@pytest.mark.parametrize("mode", MODES)
def test_batch_norm_statistics_reach_the_server(lab, mode):
    weights, accuracy = play(lab, batch_norm, options=["--mode", mode, "--run-dir", "run"])
    saved = torch.load(lab.folder / "run" / "checkpoint.pt")["model"]
    assert torch.equal(saved["0.running_mean"], weights["0.running_mean"])
    assert (weights["0.running_mean"] - 5).abs().max() < 0.5
    assert accuracy > 0.8


def batch_norm_parts(worker):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
    shards = [torch.randn(4, size, 3, dtype=torch.float64) + 5 for size in (6, 2)]
    return model, torch.optim.SGD(model.parameters(), lr=0.1), shards[worker]


def batch_norm_on_own_data():
    model, optimizer, _ = batch_norm_parts(0)
    run = paramserver.join(model, optimizer)
    for x in run.batches(batch_norm_parts(run.worker_id)[2], own_data=True):
        (loss := model(x).square().mean()).backward()
        run.step(loss)
    return model.state_dict()


def test_batch_norm_matches_a_reference_that_normalizes_each_share(lab):
    model, optimizer, first = batch_norm_parts(0)
    for shares in zip(first, batch_norm_parts(1)[2], strict=True):
        optimizer.zero_grad()
        buffers = [{name: buffer.clone() for name, buffer in model.named_buffers()} for _ in shares]
        for x, own in zip(shares, buffers, strict=True):
            (torch.func.functional_call(model, own, x).square().mean() * len(x) / 8).backward()
        optimizer.step()
        for name, buffer in model.named_buffers():
            buffer.copy_((6 * buffers[0][name] + 2 * buffers[1][name]) / 8)
    torch.testing.assert_close(play(lab, batch_norm_on_own_data), model.state_dict(), rtol=0, atol=1e-9)


def falling_variance():
    model = nn.BatchNorm1d(4, momentum=0.9).double()
    run = paramserver.join(model, torch.optim.Adam(model.parameters()), local_steps=3)
    for epoch in run.epochs(6):
        for _ in run.steps(6):
            assert model.running_var.min() >= 0
            (loss := model(torch.randn(16, 4).double() * (100 if epoch < 2 else 0.01)).mean()).backward()
            run.step(loss)
        assert model.running_var.min() >= 0
    return model.running_var


@pytest.mark.parametrize("mode", ["local", "async"])
def test_a_falling_variance_never_overshoots_zero(lab, mode):
    assert play(lab, falling_variance, options=["--mode", mode]).max() < 0.01


def every_dtype():
    dtypes = buckets.DTYPES
    model = Probe()
    model.register_buffer("huge", torch.tensor(0))
    model.register_buffer("counter", torch.tensor(2**60 + 1))
    model.register_buffer("constants", torch.tensor([math.nan, -math.inf]))
    model.register_buffer("empty", torch.zeros(0, 3))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    for name, dtype in dtypes.items():
        model.register_buffer(f"of_{name}", torch.zeros(3).to(dtype))
    run = paramserver.join(model, model.sgd())
    if run.is_server:
        model.huge.fill_(2**53 + 1)
        for name, dtype in dtypes.items():
            model.get_buffer(f"of_{name}").copy_(torch.tensor([1, 0, 0]).to(dtype))
    for step in run.steps(2):
        assert model.huge == 2**53 + 1
        model.counter = model.counter + (3 if run.worker_id else 1)
        model.cache = torch.ones(step + 2)
        for name, dtype in dtypes.items():
            buffer = model.get_buffer(f"of_{name}")
            assert buffer.to(torch.complex128).tolist() == [1, step, step]
            buffer[1 + run.worker_id :][:1] = torch.ones(1).to(dtype)
        run.step(model.backward(1))
    for name, dtype in dtypes.items():
        buffer = model.get_buffer(f"of_{name}")
        assert (buffer.dtype, buffer.to(torch.complex128).tolist()) == (dtype, [1, 1, 1])
    return model.values(), model.huge.item(), model.counter.item(), model.cache.tolist(), str(model.constants.tolist())


def test_buffers_of_every_dtype_travel_and_counters_take_the_largest_change(lab):
    assert play(lab, every_dtype) == (-2, 2**53 + 1, 2**60 + 7, [0], "[nan, -inf]")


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


@pytest.mark.parametrize(("hook", "remark"), [(False, "The loop changes the gradient"), (True, "A hook sees")])
def test_clipping_a_share_and_averaging_outside_the_model_are_flagged_once_at_the_server(lab, hook, remark):
    assert play(lab, doubtful_habits, hook) == 5
    output = lab.processes[0].output
    assert output.count(remark) == output.count("that is not in the model") == 1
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
