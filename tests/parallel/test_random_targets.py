"""Targets that are put together at random must end as they do in one process, whether they are spread or not.

For a longer search: RANDOM_TARGETS=2000 pytest tests/parallel/test_random_targets.py. RANDOM_TARGETS=70:71 is one seed.
"""

import contextlib
import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from paramserver.parallel.workforce import Workforce
from paramserver.protocol.errors import UsageError
from tests.parallel.comparing import float64, plain, reports, seeded, without_parts
from tests.parallel.in_memory import Cluster

SEEDS = range(*map(int, os.environ.get("RANDOM_TARGETS", "8").split(":")))
WIDTH = 6
"""Also the size of some batches and shares."""
RARE = 40.0
"""In the first column of one sample of some batches."""


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x**3 * weight

    @staticmethod
    def backward(ctx, seed):
        x, weight = ctx.saved_tensors
        return 3 * seed * x**2 * weight, (seed * x**3).sum(0)


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, seed):
        return seed - seed.mean(0)


def written_in_place(m, h, x):
    h = h.clone()
    h[:, :2] *= 2
    h.T[3].add_(x[:, 1])
    h[x[:, 2] > 0] = m.weight[0]
    return h


def written_into_zeros(m, h, x):
    result, kept = torch.zeros(len(h), WIDTH), x[:, 1] > 0.5
    result[kept] = m.layer(h[kept])
    return result + h


def routed(m, h, x):
    [rows] = torch.where(x[:, 3] > 0.8)
    return h.index_add(0, rows, m.layer(h[rows]))


def doubled(m, h, x):
    one, other = m.layer(torch.cat([h, x.sin()])).chunk(2)
    return one * other


def averaged_in_a_buffer(m, h, x):
    m.average.lerp_(h.detach().mean(0), 0.3)
    return h - m.average


def counted_in_a_buffer(m, h, x):
    m.count += len(h)
    return h + 1 / m.count


def shifted_in_place(m, h, x):
    h = h.clone()
    h[1:] += x[:-1].sin()
    return h


# Each takes the model, the hidden rows and the input, and gives new hidden rows.
PER_SAMPLE = [
    written_in_place,
    written_into_zeros,
    routed,
    doubled,
    counted_in_a_buffer,
    lambda m, h, x: m.layer(h),
    lambda m, h, x: (m.weight @ h.T).T,
    lambda m, h, x: h.view(-1, 2, 3).permute(2, 0, 1).cumsum(0).permute(1, 0, 2).flatten(1),
    lambda m, h, x: h.reshape(-1, 3).softmax(1).view(len(h), -1),
    lambda m, h, x: (h.T.reshape(-1, 1) * m.weight[0, :2]).sum(1).view(WIDTH, -1).T,
    lambda m, h, x: torch.stack([h, h.cos()]).flatten(0, 1).roll(1, 1).unflatten(0, (2, -1)).prod(0),
    lambda m, h, x: h.repeat_interleave(2, 0).sin().view(-1, 2, WIDTH).sum(1),
    lambda m, h, x: h.gather(1, x.argsort(1)) + m.weight[x.argmax(1)],
    lambda m, h, x: h - h[torch.arange(len(h)), x.argmin(1)][:, None],
    lambda m, h, x: h.masked_fill(x > 1, 0) + torch.ones(len(h), 1) * m.weight[1].expand(h.shape[0], -1),
    lambda m, h, x: torch.einsum("bi,bj,ij->bj", h, x.cos(), m.weight),
    lambda m, h, x: Cubed.apply(h, m.weight[2]),
    lambda m, h, x: checkpoint(m.layer, h, use_reentrant=False),
    lambda m, h, x: h * len(h) ** -0.5 + 1 / h.size(0),
    lambda m, h, x: h + torch.randn(len(h), WIDTH) * torch.rand(()),
    lambda m, h, x: h * np.random.rand() + random.random(),
    lambda m, h, x: m.layer(h) if torch.rand(()) < 0.5 else h,
]
REDUCING = [
    averaged_in_a_buffer,
    lambda m, h, x: h - h.mean(0),
    lambda m, h, x: h / (1 + h.std()) + h.var(0, correction=0),
    lambda m, h, x: h * h.sum(0, keepdim=True).cos() + h.detach().sum() / h.numel(),
    lambda m, h, x: h + h.clamp(max=0.1).amax(0) * h.clamp(min=-0.1).min(),
    lambda m, h, x: h + (h + 0.01 * x).max(0).values,
    lambda m, h, x: h - h.logsumexp(0) + h.norm(),
    lambda m, h, x: h @ (h.T @ h) / len(h),
    lambda m, h, x: h + h[x[:, 0] > 0.7].sum(0),
    lambda m, h, x: h * (x > 0).sum() / x.numel(),
    lambda m, h, x: h / (1 + x.abs().max().item()),
    lambda m, h, x: h + h[torch.randperm(len(h))].sin(),
    lambda m, h, x: m.norm(h),
    lambda m, h, x: Centred.apply(h),
    lambda m, h, x: checkpoint(lambda h: h * h.mean(0).cos(), h, use_reentrant=False),
]
MIXING = [
    shifted_in_place,
    lambda m, h, x: h + h.roll(1, 0),
    lambda m, h, x: (h + 0.01 * x).sort(0).values,
    lambda m, h, x: h.cumsum(0),
    lambda m, h, x: h.flip(0) - h[0],
    lambda m, h, x: (h @ h.T).softmax(1) @ h,
    lambda m, h, x: h.T.reshape(h.shape),
    lambda m, h, x: torch.cat([h[len(h) // 2 :], h[: len(h) // 2]]),
    lambda m, h, x: h * torch.arange(len(h))[:, None],
    lambda m, h, x: h + torch.cat([h, x.sin()]).view(-1, 2, WIDTH).sum(1),
]
DOUBTFUL = [
    lambda m, h, x: h * 2 if len(h) > 7 else h,
    lambda m, h, x: h * 2 if len(h) % 2 else h,
    lambda m, h, x: h * (2 if len(h) == 9 else 1),
    lambda m, h, x: h / (len(h) - 0.5),
    lambda m, h, x: h / max(len(h), 10),
    lambda m, h, x: h / min(len(h), 10),
    lambda m, h, x: h * (len(h) // 2),
    lambda m, h, x: h / (m.calls + len(h)),
    lambda m, h, x: h / (1 + len(h[x[:, 0] > 20])),
    lambda m, h, x: h / (1 + len(h[x[:, 1] > 0])),
    lambda m, h, x: h * torch.linspace(0, 1, len(h))[:, None],
    lambda m, h, x: h + torch.tensor([at % 2 for at in range(len(h))])[:, None],
    lambda m, h, x: h + torch.from_numpy(np.random.randn(len(h), 1)),
    lambda m, h, x: h + torch.tensor([random.random() for _ in h])[:, None],
    lambda m, h, x: h + m.table[: len(h)],
    lambda m, h, x: h + m.weight if len(h) == WIDTH else h,
    lambda m, h, x: h / max(x[:, 0].abs().tolist()),
    lambda m, h, x: torch.stack([m.layer(row) for row in h]),
]
GATES = [
    lambda m, x: m.calls >= 2,
    lambda m, x: m.calls == 3,
    lambda m, x: x.max() > 20,
    lambda m, x: (x[:, 0] > 20).any().item(),
    lambda m, x: len(x[x[:, 0] > 20]) > 0,
    lambda m, x: random.random() < 0.3,
    lambda m, x: torch.rand(()) < 0.3,
]
ENDS = [
    lambda m, h, x: h,
    lambda m, h, x: (h.T, h[x[:, 0] > 0], len(h)),
    lambda m, h, x: F.cross_entropy(h, x.argmax(1)),
    lambda m, h, x: {"loss": h.square().sum() / len(h) + m.weight.square().sum(), "hits": (h > 0).sum()},
    lambda m, h, x: (h.clamp(max=0.1).max(), h.var(0), h.mean(0).square().sum()),
    lambda m, h, x: (h * (x > 0)).sum() / (x > 0).sum().clamp(min=1),
]

# Each takes a tensor of any shape and two of its dimensions, so it may or may not cross the batch.
MOVES = [
    lambda t, a, b: t.transpose(a, b),
    lambda t, a, b: t.movedim(a, b).contiguous(),
    lambda t, a, b: t.flatten(min(a, b), max(a, b)),
    lambda t, a, b: t.unflatten(a, (2, -1)),
    lambda t, a, b: t.unflatten(a, (-1, 3)),
    lambda t, a, b: t.reshape(-1, t.shape[a]),
    lambda t, a, b: t.reshape(t.shape[a], -1),
    lambda t, a, b: t.unsqueeze(a),
    lambda t, a, b: t.squeeze(a),
    lambda t, a, b: torch.stack([t, t.sin()], a),
    lambda t, a, b: torch.cat([t, t.cos()], a),
    lambda t, a, b: torch.cat([t, torch.ones_like(t)], a),
    lambda t, a, b: torch.cat([t, t.new_ones(t.shape)], a),
    lambda t, a, b: t.chunk(2, a)[-1],
    lambda t, a, b: t.split(2, a)[0],
    lambda t, a, b: t.narrow(a, 0, t.shape[a] // 2),
    lambda t, a, b: t.narrow(a, 0, t.shape[b]),
    lambda t, a, b: t[(slice(None),) * a + (slice(None, None, 2),)],
    lambda t, a, b: t[(slice(None),) * a + (slice(None, 6),)],
    lambda t, a, b: t.select(a, -1),
    lambda t, a, b: t.repeat_interleave(2, a),
    lambda t, a, b: t.repeat([1 + (dim == a) for dim in range(t.ndim)]),
    lambda t, a, b: t.sum(a),
    lambda t, a, b: t - t.mean(a, keepdim=True),
    lambda t, a, b: t * t.amax((a, b), keepdim=True),
    lambda t, a, b: t + t.std(a, keepdim=True, correction=0).detach(),
    lambda t, a, b: t / t.shape[a],
    lambda t, a, b: t.softmax(a),
    lambda t, a, b: t.cumsum(a),
    lambda t, a, b: t.diff(dim=a),
    lambda t, a, b: t.diagonal(0, a, b),
    lambda t, a, b: t.unfold(a, 2, 2),
    lambda t, a, b: t.tril(),
    lambda t, a, b: t @ t.mT,
    lambda t, a, b: t + t.transpose(a, b),
    lambda t, a, b: t[t > 0.2],
    lambda t, a, b: t[t.movedim(0, -1).flatten(0, -2)[0] > 0],
    lambda t, a, b: t[(t > 0.2).nonzero(as_tuple=True)],
    lambda t, a, b: t.masked_scatter(t > 0.2, t[t > 0.2].sin()),
    lambda t, a, b: t.index_put((t > 0.2,), t[t > 0.2].sin()),
    lambda t, a, b: t.index_select(a, torch.arange(t.shape[a])),
    lambda t, a, b: t.index_select(a, torch.tensor([1, 0])),
    lambda t, a, b: t.gather(a, (t > 0).long()),
    lambda t, a, b: t.scatter_add(a, (t > 0).long(), t.sin()),
    lambda t, a, b: torch.zeros(t.shape).copy_(t),
    lambda t, a, b: t + torch.rand(t.shape),
    lambda t, a, b: t * torch.arange(t.shape[-1]),
    lambda t, a, b: F.pad(t, (1, 0)),
    lambda t, a, b: F.layer_norm(t, t.shape[a:], eps=0.1),
    lambda t, a, b: F.avg_pool1d(t, 2),
    lambda t, a, b: torch.fft.fft(t, dim=a).real,
]


class Target(nn.Module):
    def __init__(self, steps, end):
        super().__init__()
        self.steps, self.end, self.calls = steps, end, 0
        self.first, self.layer, self.norm = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 2)
        self.register_buffer("average", torch.zeros(WIDTH))
        self.register_buffer("count", torch.ones(()))
        self.register_buffer("table", torch.randn(32, WIDTH))

    def forward(self, x):
        h = self.first(x / 4).tanh()
        for gate, step in self.steps:
            if gate is None or gate(self, x):
                h = step(self, h, x).tanh()
        return self.end(self, h, x)

    def __str__(self):
        parts = [*(each for step in self.steps for each in step if each), self.end]
        return ", ".join(str(each) if isinstance(each, Moves) else f"line {line(each)}" for each in parts)


def line(function):
    return function.__code__.co_firstlineno


class Moves:
    def __init__(self, chance):
        """Only such as suit every size of batch."""
        self.moves, length = [], chance.randint(2, 6)
        tensors = [torch.linspace(-1, 2, size * WIDTH).sin().view(size, 2, 3) for size in (6, 7, 12)]
        while len(self.moves) < length and tensors[0].ndim:
            move = chance.choice(MOVES), *(chance.randrange(tensors[0].ndim) for _ in range(2))
            try:
                moved = [move[0](each, *move[1:]) for each in tensors]
            except (RuntimeError, IndexError, ValueError):
                continue
            if all(0 < each.numel() < 5000 for each in moved):
                tensors = moved
                self.moves.append(move)

    def __call__(self, m, h, x):
        t = h.view(-1, 2, 3)
        for move, a, b in self.moves:
            t = move(t, a, b)
        return t

    def __str__(self):
        return ", ".join(f"line {line(move)} on {a} and {b}" for move, a, b in self.moves)


def parts(kind, chance):
    if kind == "moves":
        return [], Moves(chance)
    steps = [(None, each) for each in chance.sample(PER_SAMPLE, 2) + chance.sample(REDUCING, chance.randint(0, 2))]
    if kind == "mixing":
        steps.append((None, chance.choice(MIXING)))
    if kind == "doubtful":
        gate = chance.choice(GATES) if chance.random() < 0.6 else None
        steps.append(
            (gate, chance.choice(chance.choice([PER_SAMPLE, REDUCING, MIXING, DOUBTFUL]) if gate else DOUBTFUL))
        )
    chance.shuffle(steps)
    return steps, chance.choice(ENDS)


def trained(parallel, target, sizes, rare, options):
    model, seen = parallel(target, **options), []
    for target.calls, size in enumerate(sizes):
        x = torch.randn(size, WIDTH)
        if rare[target.calls] is not None:
            x[rare[target.calls] % size, 0] = RARE
        output = model(x.requires_grad_())
        leaves = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
        target.zero_grad()
        wanted = [each for each in leaves if torch.is_tensor(each) and each.requires_grad]
        sum((each.flatten() * torch.arange(each.numel()).cos()).sum() for each in wanted).backward()
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in (x, *target.parameters())]
        with torch.no_grad():
            for weight, gradient in zip(target.parameters(), gradients[1:], strict=True):
                weight -= 0.02 * gradient.tanh()
        seen.append({"output": output, "gradients": gradients, "buffers": [each.clone() for each in target.buffers()]})
    return seen, torch.get_rng_state(), np.random.rand(), random.random()


def outcome(kind, seed):
    """The report, unless there was a clear error."""
    chance = random.Random(f"{kind} {seed}")
    steps, end = parts(kind, chance)
    equal = chance.random() < 0.5
    sizes = [chance.choice([6, 9, 12, 18] if equal else [6, 7, 8, 11, 12, 13]) for _ in range(2)]
    sizes = [chance.choice(sizes) for _ in range(5 if kind == "doubtful" else 3)]
    rare = [chance.randrange(99) if call and chance.random() < 0.4 else None for call in range(len(sizes))]
    options = {"max_share": chance.choice([2, 3, 6])} if kind != "mixing" and chance.random() < 0.2 else {}

    def run(parallel):
        return trained(parallel, Target(steps, end), sizes, rare, options)

    about = f"seed {seed}: {Target(steps, end)}; sizes {sizes}, {'equal' if equal else 'uneven'} shares, {options}"
    cluster = Cluster()
    if equal:
        cluster.workforce.plan = Workforce.plan.__get__(cluster.workforce)
    try:
        with float64():
            try:
                expected = seeded(run, plain)
            except (RuntimeError, IndexError):
                # A move does not suit this data.
                assert kind == "moves", about
                return None
            with reports() as made, contextlib.nullcontext() if kind != "mixing" else without_parts():
                found = seeded(run, cluster.parallel)
    except UsageError:
        assert options, about
        return None
    except Exception as error:
        error.add_note(about)
        raise
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, equal_nan=True, msg=lambda why: f"{about}\n{why}")
    assert not cluster.aside, about
    made[0].about = about
    return made[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_what_can_be_spread_is(seed):
    if report := outcome("spreadable", seed):
        assert report.spread and report.by_workers and not report.whole, (report.about, report.whole)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_what_mixes_stays_whole(seed):
    report = outcome("mixing", seed)
    assert report.whole and not report.spread, report.about


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["doubtful", "moves"])
def test_the_result_is_plain_pytorchs(kind, seed):
    outcome(kind, seed)
