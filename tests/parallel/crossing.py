"""Targets that cross the batch. Each is exchanged, joined afterwards or left whole, and ends as one process does."""

import functools
import importlib.util
import math
import os
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, rnn
from torch.utils.checkpoint import checkpoint

from tests.parallel.comparing import Table, batches, mlp, sgd, step, toy, train
from tests.parallel.targets import Around, padded, with_buffer

case = Table()
ACROSS = r"\(crossing.py, line \d+\) reads across the samples"


def trained(parallel, forward, data=None, **attributes):
    return train(parallel(Around(forward, **attributes)), data=data)


def trained_on_its_loss(parallel, forward, data=None, **options):
    model = parallel(Around(forward), **options)
    return train(model, model, data or padded())


def warmed_up(parallel, forward, sizes=(12, 12, 12, 12)):
    """`forward` is also given a factor, which is 0 in the first two calls and hides what it multiplies."""
    model, losses = parallel(Around(lambda self, x: forward(self.net(x), x, self.factor))), []
    for model.factor, size in zip((0.0, 0.0, 1.0, 2.0), sizes, strict=True):
        losses.append(step(sgd(model), model(toy(size)[0]).sin().mean()))
    return losses, dict(model.state_dict())


def images(count=3, size=9):
    return [(torch.randn(size, 2, 5, 5), torch.randint(3, (size,))) for _ in range(count)]


def conv_net(norm):
    return nn.Sequential(nn.Conv2d(2, 4, 3), norm, nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 3))


# Batch normalization


@case(exchanges=True)
def batch_norm_over_groups_that_come_in_order(parallel):
    y = torch.arange(12) // 4
    model = parallel(nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)), strict=True)
    return train(model, data=[(torch.randn(12, 6) + 3 * F.one_hot(y, 6), y) for _ in range(4)])


@case(exchanges=True)
def batch_norm_in_every_form(parallel):
    norms = [
        nn.BatchNorm2d(4),
        nn.SyncBatchNorm(4),
        nn.BatchNorm2d(4, momentum=None),
        nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    ]
    return [train(parallel(conv_net(norm), strict=True), data=images()) for norm in norms]


@case(exchanges=True)
def batch_norm_with_shares_of_one_sample(parallel):
    return train(parallel(nn.Sequential(mlp(), nn.BatchNorm1d(3, eps=0.1)), strict=True), data=batches(4, 3))


@case(exchanges=True)
def batch_norm_as_a_function_over_tokens(parallel):
    def forward(self, x):
        tokens = torch.stack([x, x.sin(), x.cos()])
        first = F.batch_norm(tokens.flatten(0, 1), None, None, training=True).view(tokens.shape)
        second = torch.batch_norm(tokens.permute(1, 2, 0), None, self.bias, None, None, True, 0.1, 1e-3, False)
        return self.net(first.sum(0) + second[..., 0])

    return trained(parallel, forward, bias=nn.Parameter(torch.zeros(6)))


@case(exchanges=True)
def batch_norm_over_the_tokens_that_a_mask_keeps(parallel):
    def forward(self, x):
        hidden, kept = self.net(x), x[:, 0] > -0.3
        return hidden.index_put((kept,), self.norm(hidden[kept]))

    return trained(parallel, forward, norm=nn.BatchNorm1d(3))


@case(exchanges=True)
def batch_norm_in_channels_last_and_twice_a_step(parallel):
    model = parallel(conv_net(nn.BatchNorm2d(4)).to(memory_format=torch.channels_last))
    return train(model, lambda x, y: F.cross_entropy(model(x) - model(x.flip(3) * 2), y), images())


@case(exchanges=True)
def batch_norm_under_checkpointing(parallel):
    def forward(self, x):
        return checkpoint(nn.Sequential(self.norm, self.net[1:]), self.net[0](x), use_reentrant=self.reentrant)

    return [trained(parallel, forward, norm=nn.BatchNorm1d(16), reentrant=each) for each in (False, True)]


@case(exchanges=True, tolerance=2e-2)
def batch_norm_under_autocast(parallel):
    model = parallel(conv_net(nn.BatchNorm2d(4)).float(), strict=True)

    def loss(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(x.float()), y)

    return train(model, loss, images())


@case(exchanges=True)
def batch_norm_without_gradients_and_below_a_frozen_layer(parallel):
    model = parallel(nn.Sequential(nn.BatchNorm1d(6), mlp(), nn.BatchNorm1d(3)))
    with torch.no_grad():
        model(toy()[0])
    with torch.inference_mode():
        output = model(toy()[0]).clone()
    model[1].requires_grad_(False)
    return output, train(model)


@case(exchanges=True, replays=True)
def batch_norm_under_a_gradient_penalty(parallel):
    model = parallel(nn.Sequential(mlp(4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)))

    def loss(x, _):
        score = model(x.requires_grad_()) * x[:, :1].detach()
        [slope] = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score.mean() + (slope.norm(dim=1) - 1).square().mean()

    return train(model, loss)


@case(exchanges=True)
def batch_norm_between_other_layers_with_hooks_and_a_retained_graph(parallel):
    below, model, seen = nn.Linear(6, 6), parallel(nn.Sequential(mlp(), nn.BatchNorm1d(3))), []
    model[1].weight.register_hook(lambda gradient: seen.append(gradient.clone()))

    def loss(x, y):
        output = model(below(x))
        seen.extend(torch.autograd.grad(output[0].sum(), below.weight, retain_graph=True))
        return F.cross_entropy(output, y)

    return train(nn.Sequential(below, model), loss), seen


@case
def other_normalizations_need_no_exchange(parallel):
    norms = [nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True, track_running_stats=True), nn.RMSNorm(3)]
    norms += [nn.LayerNorm([4, 3, 3]), nn.LocalResponseNorm(2), nn.BatchNorm2d(4).eval()]
    return [train(parallel(conv_net(norm)), data=images()) for norm in norms]


# Reductions that the target computes on with


@case(exchanges=True)
def a_floor_under_the_loudest_value(parallel):
    data = batches(6)
    data[4][0][-1, :2] = -200
    return trained(parallel, lambda self, x: self.net(torch.maximum(x, x.max() - 80) / 40), data)


@case(exchanges=True)
def every_reduction_with_its_gradient(parallel):
    reductions = [
        lambda h: h.sum(0) / len(h),
        lambda h: h.mean(0, keepdim=True) + h.mean() + h.nansum() / h.numel() + h.nanmean(0),
        lambda h: h.amax(0) + h.min() + h.max(0).values + h.round().amax() + h.clamp(max=0.1).max(),
        lambda h: h.var(0) + h.std() + sum(torch.var_mean(h, 0, correction=0)),
        lambda h: h.logsumexp(0) + h.norm() + torch.linalg.vector_norm(h, 1, 0) + F.normalize(h.T @ h).sum(0),
        lambda h: h.median() + h.prod(0) + h.topk(1, 0).values + torch.cov(h.T)[0],
        lambda h: (h > 0).sum(0) / h.shape[0] ** 0.5 + h.count_nonzero() / 40 + (h > 1).any(0) + h.argmax(0) / 12,
        lambda h: torch.einsum("bi,bj->ij", h, h.sin()).diagonal() * (1 / h.size(0)) + h[h > 0].mean(),
    ]
    return [trained(parallel, lambda self, x, f=f: self.net(x) * f(self.net(x)).tanh(), batches(2)) for f in reductions]


@case(exchanges=True)
def a_mask_over_its_sum(parallel):
    def forward(self, x, y):
        mask = (y >= 0).double()
        return (self.net(x).square().sum(1) * mask / mask.sum()).sum()

    return [trained_on_its_loss(parallel, forward, **options) for options in ({}, {"max_share": 2})]


@case(exchanges=True)
def mixing_that_starts_late(parallel):
    model, losses = parallel(Around(lambda self, x: self.net(x - x.mean(0) if self.epoch >= 3 else x))), []
    for model.epoch, (x, y) in enumerate(batches(5)):
        losses.append(step(sgd(model), F.cross_entropy(model(x), y)))
    return losses


@case(exchanges=True)
def mixing_behind_a_parameter_that_starts_at_zero(parallel):
    return trained(parallel, lambda self, x: self.net(x + self.gate * x.mean(0)), gate=nn.Parameter(torch.zeros(())))


@case(exchanges=True)
def a_branch_that_one_sample_opens_for_all(parallel):
    data = batches(6)
    data[3][0][-1, 0] = data[5][0][0, 0] = 50
    return trained(parallel, lambda self, x: self.net(x / len(x) if x.max() > 20 else x), data)


@case(exchanges=True)
def a_number_that_python_reads(parallel):
    return trained(parallel, lambda self, x: self.net(x * (int((x > 0).sum()) / x.numel()) / x.abs().max().item()))


@case(exchanges=True)
def partners_from_anywhere_in_the_batch(parallel):
    def forward(self, x):
        hidden, nearest = self.net(x), (x[:, 0].abs() * 9).long() % len(x)
        return hidden - hidden[torch.randperm(len(x))] + hidden.index_select(0, nearest).sin()

    return trained(parallel, forward)


@case(exchanges=True)
def a_memory_bank_with_repeated_rows(parallel):
    def forward(self, x, rows):
        features = F.normalize(self.net(x))
        scores = features @ self.kept.clone().T
        with torch.no_grad():
            self.kept[rows] = F.normalize(self.kept[rows] + features)
        return scores

    model = parallel(with_buffer(Around(forward), torch.randn(3, 3)))
    return train(model, lambda x, y: F.cross_entropy(model(x, y), y))


@case(exchanges=True)
def a_codebook_that_follows_its_samples(parallel):
    def forward(self, x):
        hidden = self.net(x)
        nearest = torch.cdist(hidden, self.kept).argmin(1)
        chosen = F.one_hot(nearest, 4).double()
        output = hidden + (self.kept[nearest] - hidden).detach()
        self.kept.data.mul_(0.9).add_(chosen.T @ hidden.detach() / (1 + torch.bincount(nearest, minlength=4))[:, None])
        return output

    return train(parallel(with_buffer(Around(forward), torch.randn(4, 3))))


class Limited(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, seed):
        return seed * (0.05 / seed.norm()).clamp(max=1)


@case
def a_limit_on_the_norm_of_a_gradient(parallel):
    """Of an activation's, and of a weight's, of which each share has only a part."""
    return [
        trained(parallel, lambda self, x: Limited.apply(self.net(x))),
        trained(parallel, lambda self, x: self.net[1:](x @ Limited.apply(self.net[0].weight).T)),
    ]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        output = (x @ weight.T).tanh()
        ctx.save_for_backward(x, weight, output)
        return output

    @staticmethod
    def backward(ctx, seed):
        x, weight, output = ctx.saved_tensors
        seed = seed * (1 - output.square())
        return seed @ weight, (seed.T @ x) / len(x) + 0.01 * weight


@case
def a_backward_of_its_own_with_a_mean_and_a_decay(parallel):
    return trained(parallel, lambda self, x: self.net[2](Product.apply(x, self.net[0].weight)))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 5), nn.ModuleList(nn.Linear(6, 3) for _ in range(5))

    def forward(self, x, y):
        chances = self.router(x).softmax(1)
        weights, chosen = chances.topk(2)
        logits = torch.zeros(len(x), 3)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            logits.index_add_(0, rows, expert(x[rows]) * weights[rows, places, None])
        load = F.one_hot(chosen, 5).double().mean((0, 1))
        return F.cross_entropy(logits, y) + 0.1 * (load * chances.mean(0)).sum()


@case
def experts_with_a_balance_loss(parallel):
    model = parallel(Experts(), strict=True)
    return train(model, model)


@case(exchanges=True)
def norms_of_a_matrix(parallel):
    def forward(self, x):
        return self.net(x) / sum(torch.linalg.norm(self.net(x), order) for order in (None, 1, -1, math.inf))

    return trained(parallel, forward)


@case(exchanges=True)
def reductions_to_which_a_share_adds_nothing(parallel):
    def forward(self, x):
        hidden, kept = self.net(x), x[:, 0] > 0
        masked, chosen = hidden + torch.where(kept, 0, -math.inf)[:, None], hidden[kept]
        extremes = chosen.max(0).values + (9 * chosen).long().min() / 9 + (chosen > 0).max()
        return hidden * (masked.logsumexp(0) + chosen.norm() + extremes)

    data = batches()
    for x, _ in data:
        x[:, 0] = torch.tensor([1.0] * 8 + [-1.0] * 4)
    return trained(parallel, forward, data)


@case(exchanges=True)
def a_reduction_in_a_list_of_numbers(parallel):
    return warmed_up(parallel, lambda h, x, factor: h / torch.tensor([1 + (x.abs() * factor > 0).sum(), 2, 3]))


# Reductions that only reach an output


@case
def denominators_need_no_count(parallel):
    def masked(self, x, y):
        return (self.net(x).square().sum(1) * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1)

    def added_up(self, x, y):
        loss = F.cross_entropy(self.net(x), y).clamp(min=0.01)
        loss += self.net(x).abs().sum() / len(x) + self.net[0].weight.square().sum()
        return loss.sqrt()

    forwards = [masked, added_up, lambda self, x, y: self.net(x)[y >= 0].square().mean()]
    options = [{}, {"max_share": 1}, {"count": lambda x, y: (y >= 0).sum()}]
    return [trained_on_its_loss(parallel, forward, strict=True, **each) for forward in forwards for each in options]


@case
def every_loss_function(parallel):
    def forward(self, x, y):
        scores, kept = self.net(x), y.clamp(min=0)
        chances, signs = x[:, :3].softmax(1), x[:, 0].sign()
        steps = torch.stack([scores, -scores, 2 * scores]).log_softmax(2)
        return (
            F.nll_loss(scores.log_softmax(1), y, torch.tensor([1.0, 2.0, 5.0]))
            + F.cross_entropy(scores, chances)
            + F.kl_div(scores.log_softmax(1), chances, reduction="batchmean")
            + F.binary_cross_entropy_with_logits(scores, chances, pos_weight=torch.tensor([1.0, 2.0, 3.0]))
            + F.mse_loss(scores, chances, weight=chances)
            + F.smooth_l1_loss(scores, chances, reduction="sum") / 12
            + F.cosine_embedding_loss(scores, chances, signs)
            + F.triplet_margin_loss(scores, chances, x[:, 3:])
            + F.multi_margin_loss(scores, kept)
            + F.ctc_loss(steps, torch.ones_like(y)[:, None], torch.full_like(y, 3), torch.ones_like(y))
        )

    return trained_on_its_loss(parallel, forward)


@case
def a_branch_that_always_goes_one_way(parallel):
    def forward(self, x):
        assert 77 not in x and not x.isnan().any() and torch.equal(x, x) and (x < 99).sum() == x.numel()
        return torch.distributions.Normal(self.net(x), self.net[2].bias.exp()).log_prob(x[:, :3])

    return trained(parallel, forward)


@case
def a_loop_over_the_samples(parallel):
    def forward(self, x, y):
        rows, total = torch.zeros(len(x), 3), 0
        for at, row in enumerate(x):
            rows[at] = self.net(row)
            total += self.net(x[at, :] * int(y[at]))[: 1 + y[at]].square().mean()
        return F.cross_entropy(rows + torch.stack([self.net(row.sin()) for row in x]), y) + total / len(x)

    return trained_on_its_loss(parallel, forward, batches())


@case
def tensors_that_are_made_as_large_as_the_share(parallel):
    def forward(self, x):
        size, token = len(x), self.net[0].bias[:6]
        tokens = torch.cat([token.expand(size, 1, 6), x[:, None], token.repeat(size, 1)[:, None]], 1)
        picked = tokens[torch.arange(size), (x[:, 0] > 0).long()]
        both = self.net(torch.cat([picked, token.expand_as(x) + x.new_ones(size, 6)]))
        return both[:size] - both.chunk(2)[1] * torch.linspace(0, 1, size)[:, None], size, torch.ones(size).sum()

    model, sizes = parallel(Around(forward)), []

    def loss(x, y):
        output, *counts = model(x)
        sizes.append(counts)
        return F.cross_entropy(output, y)

    return train(model, loss), sizes


@case
def operations_that_have_no_rule(parallel):
    def forward(self, x):
        planes = F.interpolate(F.pad(x.view(-1, 1, 2, 3), (1, 1, 1, 1), "circular"), scale_factor=2, mode="bilinear")
        pooled = F.adaptive_avg_pool2d(F.pixel_unshuffle(F.pad(planes, (1, 1, 1, 1), "reflect"), 2), (3, 3))
        matrix = pooled[:, 0] @ pooled[:, 1].mT + 9 * torch.eye(3)
        return self.net(x) + torch.linalg.solve(matrix, self.net(x)) + matrix.diagonal(dim1=1, dim2=2).log()

    return trained(parallel, forward)


@case
def sequences_before_samples(parallel):
    def forward(self, x):
        steps = torch.stack([x, x.sin()])
        return self.net(self.gru(self.layer(steps, src_key_padding_mask=(x[:, :2] > 9)))[1][0])

    layers = {"layer": nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0), "gru": nn.GRU(6, 6)}
    return [train(parallel(Around(forward, **layers), **each), data=batches(2)) for each in ({}, {"max_share": 1})]


@case(stays=".")
def a_packed_sequence_as_the_argument(parallel):
    model = parallel(nn.LSTM(4, 3))

    def loss(*lengths):
        return model(rnn.pack_sequence([torch.randn(each, 4) for each in lengths], False))[0].data.square().sum()

    # It has four fields, and here it also has four rows, or four sequences.
    return train(model, loss, [(2, 5, 4, 4, 1), (1, 2, 1), (3, 1, 2, 2)])


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


@case(stays="cannot be made from its items")
def an_argument_that_cannot_be_made_from_its_items(parallel):
    model = parallel(Around(lambda self, pair: F.cross_entropy(self.net(pair[0]), pair[1])))
    return train(model, lambda x, y: model(Pair(x, y)))


@case(stays="cannot be made from its items")
def so_too_an_output(parallel):
    model = parallel(Around(lambda self, x: Pair(self.net(x), x)))
    return train(model, lambda x, y: F.cross_entropy(model(x)[0], y))


@case
def packed_sequences(parallel):
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(self.net[0](x).view(-1, 4, 4), lengths, True, self.is_sorted)
        outputs, (last, _) = self.lstm(packed)
        padded, lengths = rnn.pad_packed_sequence(outputs, total_length=4)
        return self.gru(outputs, last[-1:])[1][0] + padded.sum(0)[:, :3] / lengths[:, None]

    def run(is_sorted):
        layers = {"lstm": nn.LSTM(4, 3, 2, bidirectional=True), "gru": nn.GRU(6, 3)}
        model = parallel(Around(forward, is_sorted=is_sorted, **layers), strict=True)

        def loss(x, y):
            lengths = torch.randint(1, 5, y.shape)
            return F.cross_entropy(model(x, lengths.sort(descending=True).values if is_sorted else lengths), y)

        return train(model, loss)

    return run(False), run(True)


@case
def numbers_from_the_size_that_the_first_calls_hide(parallel):
    def assigned(h, x, factor):
        h[x[:, 0].abs() * factor > 1] = 1 / len(h)
        return h

    return warmed_up(parallel, assigned), warmed_up(parallel, lambda h, x, factor: h + h * (factor / len(x)))


@case
def a_transform_inside(parallel):
    return trained(parallel, lambda self, x: torch.vmap(torch.func.jacrev(self.net))(x).sum(2))


# Draws


@case
def layer_drop_from_every_generator(parallel):
    def forward(self, x):
        for draw in self.draws:
            x = x + self.layer(x).tanh() * draw() if draw() > 0.3 else x
        return self.net(x)

    held = [random.Random(1), np.random.default_rng(1), torch.Generator().manual_seed(1)]
    draws = [lambda: torch.rand(()), lambda: np.random.rand(), lambda: random.random(), random.random]
    draws += [held[0].random, lambda: held[1].random(), lambda: torch.rand((), generator=held[2])]
    result = train(parallel(Around(forward, layer=nn.Linear(6, 6), draws=draws), strict=True), data=batches(6))
    return result, [float(draw()) for draw in draws]


@case
def noise_that_is_made_for_each_sample_beside_a_draw_for_all(parallel):
    def forward(self, x):
        scale, noise = np.random.rand(), np.random.randn(len(x), 6)
        return self.net(x + torch.from_numpy(scale * noise) + torch.randn(x.shape) * torch.rand(len(x), 1))

    return trained(parallel, forward), torch.rand(1), np.random.rand()


# What the target reads, and what a check could leave behind


@functools.lru_cache
def projection(width):
    return torch.randn(width, 6)


@case(stays="cache of projection had yet to be filled", spreads=True)
def a_random_table_in_a_cache(parallel):
    projection.cache_clear()
    return trained(parallel, lambda self, x: self.net(x @ projection(x.shape[1]))), torch.rand(1)


class Teacher(Around):
    @functools.cache  # noqa: B019
    def centres(self, *, scale):
        return scale * F.normalize(self.kept)


@case(stays="cache of centres had yet to be filled", spreads=True)
def a_cache_that_is_cleared_and_one_that_goes_stale(parallel):
    model = parallel(with_buffer(Teacher(lambda self, x: self.net(x) @ self.centres(scale=2)), torch.randn(3, 3)))
    losses = []
    for number, (x, y) in enumerate(batches(8)):
        model.kept.copy_(torch.randn(3, 3))
        if number % 3 == 0:
            Teacher.centres.cache_clear()
        losses.append(step(sgd(model), F.cross_entropy(model(x), y)))
    return losses


@case
def weights_in_the_cache_of_a_package(parallel):
    model = mlp()
    parametrizations.weight_norm(model[0])
    parallel(model)

    def loss(x, y):
        with parametrize.cached():
            return F.cross_entropy(model(x), y) + model[0].weight.square().sum()

    def twice(x, y):
        with parametrize.cached():
            return F.cross_entropy(model(x) + model(-x), y)

    return train(model, loss), train(model, twice)


@case
def an_environment_variable_that_changes(parallel):
    model, losses = parallel(Around(lambda self, x: self.net(x) / float(os.getenv("CASE_TEMPERATURE", "1")))), []
    for number, (x, y) in enumerate(batches(5)):
        os.environ.update({"CASE_TEMPERATURE": str(number)} if number % 4 else {})
        losses.append(step(sgd(model), F.cross_entropy(model(x), y)))
        os.environ.pop("CASE_TEMPERATURE", None)
    return losses


# The portable tests do without it, since Wine cannot load it.
@(case if importlib.util.find_spec("tokenizers") else id)
def a_large_native_tokenizer_that_changes(parallel):
    from tokenizers import Tokenizer, models, pre_tokenizers

    def forward(self, texts):
        return torch.stack([self.table(torch.tensor(self.words.encode(text).ids)).mean(0) for text in texts])

    words = Tokenizer(models.WordLevel({f"word{n}": n for n in range(8000)}, "word0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    model, losses = parallel(Around(forward, words=words, table=nn.Embedding(50, 3))), []
    for longest, (_, y) in zip((4, 4, 4, 8), batches(), strict=True):
        words.enable_truncation(longest)
        texts = [" ".join(f"word{n}" for n in row) for row in torch.randint(50, (12, 10)).tolist()]
        losses.append(step(sgd(model), F.cross_entropy(model(texts), y)))
    return losses


@case(stays="it draws from its argument")
def a_generator_for_each_sample(parallel):
    def forward(self, x, generators):
        return self.net(x + torch.stack([torch.randn(6, generator=each) for each in generators]))

    model = parallel(Around(forward))
    generators = [torch.Generator().manual_seed(seed) for seed in range(12)]
    return train(model, lambda x, y: F.cross_entropy(model(x, generators), y))


@case(stays="its weights change between a call and its backward", spreads=True)
def weights_changed_unseen_between_forward_and_backward(parallel):
    model = parallel(mlp())
    optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
    for x, y in batches():
        first, second = (F.cross_entropy(model(each), y) for each in (x, -x))
        step(optimizer, first)
        model[2].weight.data.clamp_(-0.2, 0.2)
        step(optimizer, second)
    return model.state_dict()


@case(exchanges=None)
def rows_that_are_assigned_by_a_selection(parallel):
    def forward(self, x):
        scores, out = self.net(x), x.new_zeros(len(x), 3)
        for expert in range(3):
            rows, _ = torch.where(x[:, :3].argmax(1, keepdim=True) == expert)
            out[rows] += scores[rows] * (expert + 1)
        out[x[:, 4] > 0.5] = scores[x[:, 4] > 0.5].sin()
        return out

    return trained(parallel, forward, batches(8))


# What must not be cut


@case(stays=ACROSS)
def reading_across_samples(parallel):
    ways = [
        lambda h: h.cumsum(0),
        lambda h: h.softmax(0),
        lambda h: h.sort(0).values,
        lambda h: h - h[0],
        lambda h: h[np.random.permutation(len(h))],
        lambda h: h @ h.T @ h,
        lambda h: h.flip(0),
        lambda h: h * torch.arange(len(h))[:, None],
        lambda h: torch.cat([h[:20], h[20:]]),
        lambda h: F.avg_pool1d(h.T[None], 3, 1, 1)[0].T,
        lambda h: F.layer_norm(h, h.shape),
        lambda h: h[[0] * len(h)],
    ]
    return [trained(parallel, lambda self, x, way=way: way(self.net(x)), batches(2)) for way in ways]


@case(stays=ACROSS)
def places_in_the_batch_that_a_few_samples_do_not_show(parallel):
    def first_row(h, x, factor):
        h[0] += factor
        return h

    def first_entry(h, x, factor):
        h[0, 1] = factor * h[0, 2].detach()
        return h

    def rows_of_a_table(h, x, factor):
        table = torch.zeros(32, 3)
        table[: len(h)].add_(factor * h)
        return table.sum(0) + h.sum(0)

    def into_its_operand(h, x, factor):
        return h + F.normalize(factor * x[:, :3], dim=0, out=torch.empty(len(x), 3))

    def places_in_a_selection(h, x, factor):
        return h[torch.where(x[x[:, 0].abs() * factor < 1][:, 1] > 0)]

    def sliced_places(h, x, factor):
        return h[(x.T * factor > 1).nonzero()[:, 1:][:, 0]].sum() + h.sum()

    def two_orders(h, x, factor):
        kept = x[:, 0] * factor >= 0
        return (torch.cat([h[kept], h[~kept]]) * torch.cat([h[~kept], h[kept]])).sum()

    forwards = [first_row, first_entry, rows_of_a_table, into_its_operand, places_in_a_selection, sliced_places]
    forwards += [two_orders, lambda h, *_: h[:8, :], lambda h, *_: h.split(6)[0]]
    return [warmed_up(parallel, forward) for forward in forwards]


@case(stays="depends on the other samples")
def a_python_list_that_alternates(parallel):
    return trained(parallel, lambda self, x: self.net(x + torch.tensor([at % 2 for at in range(len(x))])[:, None]))


@case(stays="in no proportion", spreads=True)
def numbers_that_look_constant_at_first(parallel):
    return [
        warmed_up(parallel, lambda h, *_: h / max(len(h), 12), (8, 8, 13, 14)),
        warmed_up(parallel, lambda h, *_: h[:, len(h) // 12], (8, 8, 13, 14)),
        warmed_up(parallel, lambda h, x, factor: h / (1 + len(x[x[:, 0].abs() * factor > 0]))),
    ]


@case(stays=f"`roll` {ACROSS}", spreads=True)
def mixing_in_some_calls(parallel):
    return trained(parallel, lambda self, x: self.net(x.roll(6, 0) if torch.rand(()) < 0.3 else x), batches(12))


@case(stays=f"`cat` {ACROSS}")
def a_ring_buffer_filled_inside(parallel):
    def forward(self, x):
        self.kept.copy_(torch.cat([x, self.kept])[:30])
        return self.net(x)

    return train(parallel(with_buffer(Around(forward), torch.zeros(30, 6))))


@case(stays="the whole batch takes a path|a path that the whole batch does not|in no proportion")
def the_size_of_the_batch_in_no_proportion(parallel):
    forwards = [
        lambda self, x: self.net(x * 2 if len(x) > 8 else x),
        lambda self, x: self.net(x / (len(x) - 0.5)),
        lambda self, x: self.net(x * max(len(x), 8)),
    ]
    return [trained(parallel, forward) for forward in forwards]


@case(stays="takes the samples out of torch|in no proportion")
def mixing_in_numpy_or_python(parallel):
    def in_numpy(self, x):
        return self.net(torch.from_numpy(np.maximum(x.numpy(), x.numpy().max() - 80)))

    return trained(parallel, in_numpy), trained(parallel, lambda self, x: self.net(x / max(x[:, 0].tolist())))
