"""The kinds of target, argument and output that must be spread, and those that must stay on the server."""

import collections
import dataclasses
import functools

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.parallel.comparing import Table, batches, mlp, plain, sgd, step, toy, train

case = Table()
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    kind: str


class Around(nn.Module):
    """An MLP, and a forward that is given as a function."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.net, self.function = mlp(), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def with_buffer(model, value):
    model.register_buffer("kept", value)
    return model


def padded():
    """The first batch has no padding, so that a check of it cannot tell a mean over tokens from one over samples."""
    return [(x, y.where(torch.arange(12) % 12 < most, -100)) for most, (x, y) in zip((12, 12, 3, 7), batches())]  # noqa: B905


# Arguments and outputs


@case
def nested_arguments_and_outputs(parallel):
    def forward(self, batch, scale, *, names, offset):
        x, [mask, pair] = batch["x"], batch["more"]
        lengths = torch.tensor([len(name) for name in names])[:, None]
        logits = self.net(x * mask + pair.first - torch.from_numpy(pair.second)) * scale + offset + lengths / 9
        return {"scores": Scores(logits, "raw"), "pair": Pair(logits.T, None), "names": [n.upper() for n in names]}

    model = parallel(Around(forward))

    def loss(x, y):
        batch, names = {"x": x, "more": [x > 0, Pair(x.sin(), np.cos(x.numpy()))]}, ["ab" * n for n in y.tolist()]
        output = model(batch, 0.5, names=names, offset=torch.arange(3.0))
        assert output["names"] == [name.upper() for name in names]
        assert (output["scores"].kind, output["pair"].second) == ("raw", None)
        return F.cross_entropy(output["scores"].logits, y) + output["pair"].first[0] @ x[:, 0]

    return train(model, loss)


@case
def the_batch_in_the_second_dimension(parallel):
    model = parallel(nn.LSTM(6, 5, 2), dim=1)
    optimizer, state = sgd(model), (torch.zeros(2, 9, 5), torch.zeros(2, 9, 5))
    for _ in range(3):
        output, state = model(torch.randn(9, 9, 6), tuple(each.detach() for each in state))
        step(optimizer, (output * torch.randn(9, 9, 5)).mean() + state[1][0, 3].sum())
    return model.state_dict()


@case
def a_tree_of_dimensions_keeps_a_table_whole(parallel):
    model = parallel(Around(lambda self, x, table: self.net(x) @ table.T), dim=(0, None))
    table = torch.randn(12, 3, requires_grad=True)
    return train(model, lambda x, y: F.cross_entropy(model(x, table), y)), table.grad


@case
def samples_flattened_with_time(parallel):
    model = parallel(Around(lambda self, x: self.net(x).view(-1, 3)), dim=1)
    return train(model, lambda x, _: (model(torch.stack([x, x.cos()])) * torch.randn(24, 3)).mean())


@case
def a_list_of_tensors_of_different_sizes(parallel):
    model = parallel(Around(lambda self, items: [{"scores": self.net(each)} for each in items]))

    def loss(x, y):
        outputs = model([x[: 1 + count] for count in y.tolist()])
        return sum(n * each["scores"].square().mean() for n, each in enumerate(outputs)) / 50

    return train(model, loss)


@case
def gradients_for_inputs(parallel):
    below, model = nn.Linear(6, 6), parallel(mlp())
    x = torch.randn(12, 6, requires_grad=True)
    [attack] = torch.autograd.grad(model(x).square().sum(), x)
    assert all(each.grad is None for each in model.parameters())
    return attack, train(nn.Sequential(below, model))


@case
def evaluation(parallel):
    model, x = parallel(nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout()).eval()), toy()[0]
    with torch.no_grad():
        first = model(x)
    with torch.inference_mode():
        second = model(x + 1)
    return first, second.clone(), first.requires_grad, train(model)


@case
def a_function_is_differentiable_in_all_that_it_reaches(parallel):
    model, raw = mlp(), torch.ones(6, requires_grad=True)
    optimizer = torch.optim.SGD([raw, *model.parameters()], 0.1)

    @parallel
    def forward(x):
        return model(x * scale) + model[2].bias * raw[0]

    for x, y in batches():
        scale = raw.exp()
        step(optimizer, F.cross_entropy(forward(x), y))
    return model.state_dict(), raw.detach()


@case
def a_method_and_a_partial(parallel):
    class Model(Around):
        @parallel(dim=0)
        def encode(self, x):
            return self.net(x)

    model = Model(None)
    scaled = parallel(functools.partial(lambda net, x: 2 * net(x), model.net))
    return train(model, lambda x, y: F.cross_entropy(model.encode(x) + scaled(x), y))


@case
def a_nested_target_runs_where_it_is(parallel):
    inner = parallel(mlp(6))
    helper = parallel(lambda x: inner(x).tanh())
    return train(parallel(Around(lambda self, x: self.net(helper(x)), inner=inner)))


@case
def keep_leaves_out_what_cannot_be_joined(parallel):
    model = Around(lambda self, x, y: {"loss": F.cross_entropy(self.net(x), y), "cache": object()})
    parallel(model, keep="loss")
    return train(model, lambda x, y: model(x, y)["loss"])


@case
def a_loss_function_inside_needs_no_count(parallel):
    weights = torch.tensor([1.0, 2.0, 20.0])
    model = parallel(Around(lambda self, x, y: F.cross_entropy(self.net(x), y, weight=weights, label_smoothing=0.1)))
    return train(model, model, padded())


@case(exchanges=True)
def sums_and_means_inside(parallel):
    def forward(self, x, y):
        logits = self.net(x)
        hits = (logits.argmax(1) == y).sum()
        return logits.square().mean(), F.cross_entropy(logits, y, reduction="sum"), hits, logits.abs().mean().item()

    model, seen = parallel(Around(forward)), []

    def loss(x, y):
        mean, total, *figures = model(x, y)
        seen.append(figures)
        return mean + total / 12

    return train(model, loss), seen


@case
def max_share(parallel):
    most = 24 if parallel is plain else 3

    def forward(self, x):
        assert len(x) <= most
        return self.net(x)

    return train(nn.Sequential(nn.Linear(6, 6), parallel(Around(forward), max_share=3)), data=batches(3, 24))


# Autograd


@case
def a_derivative_inside_the_target(parallel):
    def residual(self, x):
        x.requires_grad_()
        [slope] = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        return slope - x.cos()

    model = parallel(Around(residual))
    return train(model, lambda x, _: model(x).square().mean())


@case
def a_retained_graph(parallel):
    model = parallel(mlp())

    def loss(x, y):
        output = model(x)
        output.square().mean().backward(retain_graph=True)
        model[0].weight.grad, kept = None, model[0].weight.grad
        return F.cross_entropy(output, y) * (1 + kept.norm())

    return train(model, loss)


@case(replays=True)
def a_hessian_vector_product(parallel):
    model, (x, y) = parallel(mlp()), toy()
    gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()), create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in gradients), list(model.parameters()))


@case
def a_parameters_hooks_see_the_whole_gradient_once(parallel):
    model, seen = parallel(mlp()), []
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[2].bias.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad.clone()))
    return train(model), seen


@case(exchanges=None)
def a_branch_that_few_samples_take(parallel):
    def forward(self, x):
        output, rare = self.net(x), x[:, 0] > 1.5
        return output.index_put((rare,), self.rare(x[rare])) if rare.any() else output

    model = parallel(Around(forward, rare=nn.Linear(6, 3), unused=nn.Linear(1, 1)))
    return train(model, data=batches(8), optimizer=torch.optim.AdamW(model.parameters())), model.unused.bias.grad


@case
def sparse_gradients(parallel):
    model = parallel(nn.Embedding(30, 3, sparse=True))
    data = [(torch.randint(30, (12,)), y) for _, y in batches()]
    return train(model, data=data, optimizer=torch.optim.SparseAdam(model.parameters(), 0.1))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, seed):
        return -seed


@case
def the_scripts_own_autograd_function(parallel):
    return train(parallel(Around(lambda self, x: self.net[2](Reversed.apply(self.net[:2](x))))))


def checkpointed(reentrant):
    return Around(lambda self, x: checkpoint(self.net[1:], self.net[0](x), use_reentrant=reentrant))


@case
def checkpointing(parallel):
    return train(parallel(checkpointed(False)))


@case
def reentrant_checkpointing(parallel):
    return train(parallel(checkpointed(True)))


@case(tolerance=2e-2)
def autocast(parallel):
    model = parallel(mlp().float())

    def loss(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(x.float())
        assert output.dtype == torch.bfloat16
        return F.cross_entropy(output.float(), y)

    return train(model, loss)


@case(replays=True)
def a_scaler_skips_the_steps_that_overflow(parallel):
    model, scaler = parallel(mlp()), torch.amp.GradScaler("cpu", init_scale=2.0**10)
    optimizer = sgd(model)
    for number, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        losses = F.cross_entropy(model(x), y, reduction="none")
        scaler.scale((losses * torch.tensor([1.0] * 11 + [1e308 if number == 1 else 1.0])).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**9
    return model.state_dict()


@case(stays="not finite", spreads=True)
def an_output_that_is_not_finite_is_passed_on(parallel):
    model, outputs = parallel(mlp()), []
    for number, (x, _) in enumerate(batches()):
        x[-1] = torch.nan if number == 2 else 0
        outputs.append(model(x).detach())
    return outputs


# What resists pickling, or changes unseen


@case
def parametrizations_of_torch(parallel):
    model = nn.Sequential(nn.Linear(6, 6), mlp())
    parametrizations.orthogonal(model[0])
    parametrizations.weight_norm(model[1][0])
    parametrizations.spectral_norm(model[1][2])
    parallel(model)
    return train(model, lambda x, y: F.cross_entropy(model(x) - model(x.cos()), y))


@case
def weights_that_a_hook_computes(parallel):
    model = nn.Sequential(nn.Linear(6, 6), mlp())
    prune.l1_unstructured(model[0], "weight", 0.5)
    nn.utils.weight_norm(model[1][0])
    nn.utils.spectral_norm(model[1][2])
    return train(parallel(model))


@case(stays="lazy module", spreads=True)
def a_lazy_module(parallel):
    return train(parallel(nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.LazyLinear(3))))


@case
def compiled_before(parallel):
    in_place = Around(lambda self, x: self.net(x).repeat(1, 2))
    in_place.compile(backend="eager")
    model = nn.Sequential(parallel(in_place), parallel(torch.compile(nn.Linear(6, 3), backend="aot_eager")))
    return train(model, data=batches(2))


@case
def compiled_after(parallel):
    return train(torch.compile(parallel(Around(lambda self, x: self.net(x))), backend="eager"), data=batches(2))


@case
def a_fused_optimizer(parallel):
    model = parallel(mlp())
    return train(model, optimizer=torch.optim.AdamW(model.parameters(), 0.05, fused=True))


@case
def one_element_changed_through_data(parallel):
    model, x = parallel(nn.Linear(6, 500).requires_grad_(False)), toy()[0]
    outputs = [model(x)]
    model.weight.data[17, 3] += 1
    outputs.append(model(x))
    model.bias.data = model.bias.data + 1
    return [*outputs, model(x)]


@case
def statistics_that_batch_norm_changed_elsewhere(parallel):
    norm, outputs = nn.BatchNorm1d(6), []
    evaluate = parallel(lambda x: F.batch_norm(x, norm.running_mean, norm.running_var))
    for x, _ in batches():
        norm(x + 3)
        outputs.append(evaluate(x))
    return outputs


@case
def views_and_tied_weights(parallel):
    def forward(self, x):
        assert self.row.data_ptr() == self.net[0].weight[3].data_ptr() and self.tied.weight is self.net[0].weight
        return self.net[2](self.tied(x * self.row)) + self.net(x) * self.wide[0]

    model = Around(forward, tied=nn.Linear(6, 16))
    model.tied.weight, model.row = model.net[0].weight, model.net[0].weight.detach()[3]
    model.wide = model.net[2].bias.detach().expand(4, 3)
    return train(parallel(model))


@case
def a_model_that_changes_during_the_run(parallel):
    factor = 1.0
    model = parallel(Around(lambda self, x: self.net(x) * factor / self.temperature, temperature=1.0))
    results = [train(model, data=batches(2))[0]]
    model.temperature = 0.5
    results.append(train(model, data=batches(1))[0])
    factor = 3.0
    results.append(train(model, data=batches(1))[0])
    hook = model.net[0].register_forward_hook(lambda module, inputs, output: output.abs())
    results.append(train(model, data=batches(1))[0])
    hook.remove()
    model.net.append(nn.Linear(3, 7))
    model.net[0].weight = nn.Parameter(torch.randn(16, 6))
    return results, train(model)


@case
def indices_into_a_tensor_that_is_sent_once(parallel):
    model, (x, y) = mlp(), toy(480)
    loss = parallel(lambda rows: F.cross_entropy(model(x[rows]), y[rows]))
    return train(model, loss, [[rows] for rows in torch.randperm(480)[:48].split(12)])


@case
def attention_with_a_mask_that_goes_whole(parallel):
    model = parallel(nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True))
    mask, x = nn.Transformer.generate_square_subsequent_mask(4, dtype=torch.float64), torch.randn(12, 4, 6)
    trained = train(model, lambda x: model(x, mask)[..., 0].square().mean(), [[x], [x.cos()]])
    with torch.no_grad():
        return trained, model.eval()(x, mask)


@case(exchanges=True)
def buffers_that_count_and_average(parallel):
    def forward(self, x):
        self.kept += len(x)
        self.steps += 1
        self.mean.lerp_(x.mean(0), 0.1)
        self.peak = torch.maximum(self.peak, x.max())
        return self.net(x)

    model = with_buffer(Around(forward), torch.tensor(0))
    for name, value in {"steps": torch.tensor(0), "mean": torch.zeros(6), "peak": torch.tensor(0.0)}.items():
        model.register_buffer(name, value)
    return train(parallel(model))


# What must stay on the server


@case(stays="scale_grad_by_freq")
def an_embedding_that_counts_its_indices(parallel):
    model = parallel(nn.Embedding(500, 3, scale_grad_by_freq=True))
    return train(model, data=[(torch.arange(12) % 11, y) for _, y in batches()])


@case
def a_layer_that_is_moved_to_where_it_is(parallel):
    return train(parallel(Around(lambda self, x: self.net.to(x.device, x.dtype)(x))))


@case
def a_squeezed_output_of_four_samples(parallel):
    model = parallel(Around(lambda self, x: self.net(x)[:, :1].squeeze()))
    return train(model, lambda x, y: F.mse_loss(model(x), x[:, 0]), batches(4, 4)[:1] + batches())


@case
def flattened_logits_that_are_nearly_alike(parallel):
    model = parallel(Around(lambda self, x: 1 + 1e-10 * self.net(x).flatten(0, 1)), dim=1)
    return [1e3 * model(torch.randn(3, 12, 6)).detach() for _ in range(3)]


def with_hidden(self, x):
    hidden = self.net[0](x)
    return self.net[1:](hidden), hidden, hidden


@case
def an_intermediate_that_is_returned_too(parallel):
    model = parallel(Around(with_hidden))

    def loss(x, y):
        logits, hidden, again = model(x)
        assert hidden is again
        logits.register_hook(lambda gradient: 2 * gradient)
        return F.cross_entropy(logits.mul_(2), y) + hidden.square().mean()

    hidden = model(toy(12)[0])[1]
    return torch.autograd.grad(hidden.square().sum(), hidden), train(model, loss)


@case(stays=r"it changes Around.*\.kl")
def a_loss_kept_in_an_attribute(parallel):
    def forward(self, x):
        output = self.net(x)
        self.kl = output.square().mean()
        return output

    model = parallel(Around(forward))
    return train(model, lambda x, y: F.cross_entropy(model(x), y) + model.kl)


@case(stays="it changes features")
def a_hook_that_collects_features(parallel):
    model, features = parallel(mlp()), []
    model[0].register_forward_hook(lambda module, inputs, output: features.append(output))
    return train(model, lambda x, y: F.cross_entropy(model(x), y) + features.pop().square().mean())


@case
def a_counter(parallel):
    def forward(self, x):
        self.calls += 1
        return self.net(x) / self.calls

    model = parallel(Around(forward, calls=0))
    return train(model), model.calls


@case(stays="it changes its argument")
def an_argument_changed_in_place(parallel):
    data = batches()
    return train(parallel(nn.Sequential(nn.ReLU(inplace=True), mlp())), data=data), data


@case(stays=r"it changes Embedding.*\.weight")
def a_parameter_changed_in_place(parallel):
    return train(parallel(nn.Embedding(3, 3, max_norm=0.5)), data=[(y, y) for _, y in batches()])


@case(stays="sets a backward hook")
def a_backward_hook_inside(parallel):
    def forward(self, x):
        output = self.net(x)
        output.register_hook(lambda seed: seed / seed.norm())
        return output

    return train(parallel(Around(forward)))


@case(exchanges=None)
def a_backward_that_keeps_a_statistic(parallel):
    class Tracked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, peak):
            ctx.peak = peak
            return x.clone()

        @staticmethod
        def backward(ctx, seed):
            ctx.peak.copy_(seed.abs().max())
            return seed, None

    model = Around(lambda self, x: Tracked.apply(self.net(x), self.kept))
    return train(parallel(with_buffer(model, torch.zeros(()))))


@case(stays="is a Normal, which cannot be joined")
def an_output_of_another_type(parallel):
    model = parallel(Around(lambda self, x: torch.distributions.Normal(self.net(x), 1.0)))
    return train(model, lambda x, _: -model(x).log_prob(x[:, :3]).mean())


@case(stays="a share of the batch raised")
def a_batch_size_that_is_written_into_the_model(parallel):
    return train(parallel(Around(lambda self, x: self.net(x.view(12, 6)))))


@case
def noise_from_a_generator_that_the_target_makes(parallel):
    def own(self, x):
        return self.net(x + torch.randn(x.shape, generator=torch.Generator().manual_seed(1)))

    return train(parallel(Around(own)))


@case(stays="seeds a random generator")
def noise_from_a_seed_that_the_target_sets(parallel):
    def forked(self, x):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return self.net(x + torch.randn_like(x))

    return train(parallel(Around(forked)))


@case
def a_seed_that_the_target_leaves_set(parallel):
    return train(parallel(Around(lambda self, x: torch.manual_seed(3) and self.net(x)))), torch.rand(3)


@case(stays="torch.func")
def under_a_transform(parallel):
    model = parallel(mlp())
    return torch.func.grad(lambda x: model(x).square().sum())(toy()[0]).detach()
