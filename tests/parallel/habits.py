"""What real training loops do, each written as the plain loop and one call of `parallel`."""

import contextlib
import copy
import ctypes
import math
import os
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info, random_split

from tests.parallel.comparing import Table, batches, mlp, sgd, step, toy, train

case = Table()


def shuffled(samples=48):
    return DataLoader(TensorDataset(*toy(samples)), 12, shuffle=True)


class FromFirstBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(6))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.ready.fill_(True)
        return x + self.shift


@case(stays=r"it changes Sequential.*\.0\.shift", spreads=True)
def a_layer_sets_itself_from_the_first_batch(parallel):
    return train(parallel(nn.Sequential(FromFirstBatch(), mlp())))


@case
def class_weights(parallel):
    model, weights = parallel(mlp()), torch.tensor([1.0, 1.0, 20.0])
    return train(model, lambda x, y: F.cross_entropy(model(x), y, weight=weights))


@case
def ignored_labels(parallel):
    model = parallel(mlp())
    return train(model, data=[(x, y.where(torch.arange(12) < 3, -100)) for x, y in batches()])


@case
def a_summed_loss(parallel):
    model = parallel(mlp())
    return train(model, lambda x, y: F.cross_entropy(model(x), y, reduction="sum"))


@case
def a_loss_weight_that_follows_a_counter(parallel):
    model, state = parallel(mlp()), {"step": 0}

    def loss(x, y):
        state["step"] += 1
        output = model(x)
        return F.cross_entropy(output, y) + state["step"] / 4 * output.square().mean()

    return train(model, loss), state


@case
def a_crash_that_the_script_catches(parallel):
    model = parallel(mlp())
    with contextlib.suppress(MemoryError):
        model(toy()[0])
        raise MemoryError
    return train(model)


@case
def a_moving_average_in_plain_tensors(parallel):
    model = parallel(mlp())
    optimizer, shadow = torch.optim.Adam(model.parameters(), 0.02), [p.detach().clone() for p in model.parameters()]
    for x, y in shuffled():
        step(optimizer, F.cross_entropy(model(x), y))
        for average, parameter in zip(shadow, model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.1)
    for average, parameter in zip(shadow, model.parameters(), strict=True):
        parameter.data.copy_(average)
    return model(x).detach()


@case
def mixup_in_pairs(parallel):
    model = parallel(mlp())

    def loss(x, y):
        assert len(x) % 2 == 0
        output = model(0.7 * x + 0.3 * x.flip(0))
        return 0.7 * F.cross_entropy(output, y) + 0.3 * F.cross_entropy(output, y.flip(0))

    return train(model, loss)


class Scaled(nn.Linear):
    peak = 1.0

    def forward(self, x):
        self.peak = max(self.peak, x.abs().max().item())
        return super().forward(x / self.peak)

    def get_extra_state(self):
        return self.peak

    def set_extra_state(self, peak):
        self.peak = peak


@case(exchanges=True)
def a_running_scale_in_extra_state(parallel):
    return train(parallel(Scaled(6, 3)), data=[(x * 10**n, y) for n, (x, y) in enumerate(batches(), 1)])


@case
def accumulation_by_hand(parallel):
    model = parallel(mlp())
    optimizer = sgd(model)
    for number, (x, y) in enumerate(batches(8)):
        (F.cross_entropy(model(x), y) / 4).backward()
        if number % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@case
def an_extension_that_holds_the_interpreter(parallel):
    model = parallel(mlp())
    optimizer = sgd(model)
    for number, (x, y) in enumerate(batches()):
        loss = F.cross_entropy(model(x), y)
        # Longer than a peer may be silent.
        if number == 1:
            ctypes.PyDLL("kernel32").Sleep(800) if os.name == "nt" else ctypes.PyDLL(None).usleep(800_000)
        step(optimizer, loss)
    return model.state_dict()


@case
def a_hook_that_keeps_the_last_gradient(parallel):
    model, last = parallel(nn.Linear(6, 3000)), {}

    def optimistic(*_):
        for parameter in model.parameters():
            gradient = parameter.grad
            parameter.grad, last[parameter] = 2 * gradient - last.get(parameter, gradient), gradient

    optimizer = sgd(model)
    optimizer.register_step_pre_hook(optimistic)
    return train(model, data=batches(6), optimizer=optimizer)


@case
def negatives_from_the_batch(parallel):
    model = parallel(mlp(4))

    def loss(x, _):
        scores = F.normalize(model(x)) @ F.normalize(model(x + 0.3 * torch.randn_like(x))).T / 0.2
        return F.cross_entropy(scores, torch.arange(len(x)))

    return train(model, loss)


@case
def labels_numbered_by_a_set(parallel):
    x, y = toy()
    names = [("ant", "bee", "cat")[each] for each in y]
    classes = list(set(names))
    labels = torch.tensor([classes.index(name) for name in names])
    return train(parallel(mlp()), data=DataLoader(TensorDataset(x, labels), 12))


@case
def a_loader_that_changes_its_batches(parallel):
    class Halving(DataLoader):
        def __iter__(self):
            return ((x / 2, y) for x, y in super().__iter__())

    return train(parallel(mlp()), data=Halving(TensorDataset(*toy()), 12, shuffle=True))


@case
def a_rate_set_by_hand_and_a_break(parallel):
    model = parallel(mlp())
    optimizer = sgd(model)
    for number, (x, y) in enumerate(shuffled(120), 1):
        optimizer.param_groups[0]["lr"] = 0.5 * min(number / 2, 2 / number)
        step(optimizer, F.cross_entropy(model(x), y))
        if number == 5:
            break
    return model.state_dict()


class Projected(nn.Linear):
    def __init__(self):
        super().__init__(32, 3)
        self.register_buffer("projection", torch.randn(6, 32), persistent=False)

    def forward(self, x):
        return super().forward((x @ self.projection).sin())


@case
def a_random_buffer_that_is_not_saved(parallel):
    return train(parallel(Projected()))


@case
def pruning_through_data(parallel):
    model = parallel(mlp())
    optimizer = sgd(model)
    for number, (x, y) in enumerate(batches(7), 1):
        step(optimizer, F.cross_entropy(model(x), y))
        if number % 3 == 0:
            weight = model[0].weight.data
            weight.masked_fill_(weight.abs() < weight.abs().median(), 0)
    return model.state_dict()


@case
def indices_permuted_or_shuffled_by_the_script(parallel):
    model, rows = parallel(nn.Embedding(48, 1)), list(range(48))
    train(model, lambda rows: -model(rows).sum(), [[each] for each in torch.randperm(48).split(12)])
    random.shuffle(rows)
    return train(model, lambda rows: model(rows).square().mean(), [[each] for each in DataLoader(rows, 12)])


class Curriculum(Dataset):
    def __init__(self):
        (self.x, self.y), self.epoch, self.gain = toy(24), torch.zeros(()).share_memory_(), 1.0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.x[index] * (1 + self.epoch) * self.gain, self.y[index]


def lower_the_gain(_):
    get_worker_info().dataset.gain = 0.1


@case
def loader_processes_that_persist(parallel):
    model, data = parallel(mlp()), Curriculum()
    loader = DataLoader(data, 12, shuffle=True, num_workers=1, persistent_workers=True, worker_init_fn=lower_the_gain)
    for epoch in range(2):
        data.epoch.fill_(epoch)
        train(model, data=loader)
    return model.state_dict()


@case(stays="has a backward hook")
def gradients_clipped_for_each_sample(parallel):
    """As Opacus does it: one hook keeps a layer's inputs, and another makes the gradients from them."""
    model, kept = parallel(nn.Linear(6, 3)), {}
    model.register_forward_hook(lambda _, inputs, output: kept.update(x=inputs[0].detach()))
    model.register_full_backward_hook(lambda _, inputs, outputs: kept.update(seed=outputs[0]))
    for x, y in batches():
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        each = kept["seed"][:, :, None] * kept["x"][:, None]
        model.weight.data -= (each * (0.1 / each.norm(dim=(1, 2), keepdim=True)).clamp(max=1)).sum(0)
    return model.state_dict()


@case
def a_ring_of_negatives_in_a_buffer(parallel):
    model = parallel(mlp(8))
    model.register_buffer("ring", F.normalize(torch.randn(32, 8)))
    model.register_buffer("at", torch.tensor(0))

    def loss(x, _):
        query, key = F.normalize(model(x)), F.normalize(model(x * 1.2)).detach()
        scores = torch.cat([(query * key).sum(1, keepdim=True), query @ model.ring.clone().T], 1) / 0.2
        model.ring[(model.at + torch.arange(len(x))) % 32] = key
        model.at.copy_((model.at + len(x)) % 32)
        return F.cross_entropy(scores, torch.zeros(len(x), dtype=torch.long))

    return train(model, loss)


@case
def a_random_split(parallel):
    training, _ = random_split(TensorDataset(*toy(60)), [48, 12])
    return train(parallel(mlp()), data=DataLoader(training, 12, shuffle=True))


@case
def sharpness_aware_steps(parallel):
    model = parallel(mlp())
    optimizer = sgd(model)
    for x, y in batches():
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
        size = torch.cat([each.flatten() for each in gradients]).norm()
        climbs = [(p, 0.05 * each / size) for p, each in zip(model.parameters(), gradients, strict=True)]
        for parameter, climb in climbs:
            parameter.data.add_(climb)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter, climb in climbs:
            parameter.data.sub_(climb)
        optimizer.step()
    return model.state_dict()


@case
def noise_from_the_scripts_generators(parallel):
    model, generator = parallel(mlp()), torch.Generator().manual_seed(0)
    return train(model, lambda x, _: (model(x) * torch.randn(12, 3, generator=generator) * torch.randn(12, 3)).mean())


@case
def a_carried_rnn_state(parallel):
    streams = torch.randn(8, 21, 1).cumsum(1) * 0.2
    model = nn.ModuleDict({"rnn": nn.GRU(1, 8, 2, batch_first=True), "head": nn.Linear(8, 1)})
    parallel(model.rnn, dim=(0, 1))
    optimizer, hidden = sgd(model), None
    for at in range(0, 20, 4):
        output, hidden = model.rnn(streams[:, at : at + 4], hidden)
        hidden = hidden.detach()
        step(optimizer, F.mse_loss(model.head(output), streams[:, at + 1 : at + 5]))
    return model.state_dict(), hidden


@case
def a_streamed_dataset(parallel):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*toy(44), strict=True)

    return train(parallel(mlp()), data=DataLoader(Stream(), 12))


@case
def two_stages_over_one_loader(parallel):
    model, loader = parallel(mlp()), shuffled()
    model[0].requires_grad_(False)
    train(model, data=loader)
    model[0].requires_grad_(True)
    return train(model, data=loader)


@case
def validation_within_an_epoch(parallel):
    model, (vx, vy), best = parallel(mlp()), toy(30), (math.inf, None)
    optimizer = torch.optim.Adam(model.parameters(), 0.3)
    for number, (x, y) in enumerate(shuffled(96)):
        step(optimizer, F.cross_entropy(model(x), y))
        if number % 2 and (score := F.cross_entropy(model(vx), vy).item()) < best[0]:
            best = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best[1])
    return best[0], model(vx).detach()


@case
def lbfgs(parallel):
    model, (x, y) = parallel(mlp()), toy()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    return [optimizer.step(closure).detach() for _ in range(2)], model.state_dict()


@case
def a_sweep_of_three_models(parallel):
    return [train(parallel(mlp(outputs)), data=batches(3)) for outputs in (3, 4, 5)]


@case
def a_gan_with_alternating_steps(parallel):
    generator, critic = parallel(mlp(6)), parallel(mlp(1))
    of_generator, of_critic = sgd(generator), sgd(critic)
    for real, _ in batches():
        fake = generator(torch.randn(12, 6))
        step(of_critic, F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean())
        step(of_generator, F.softplus(-critic(fake)).mean())
    return generator.state_dict(), critic.state_dict()


@case(replays=True)
def a_gradient_penalty(parallel):
    model = parallel(mlp(1))

    def loss(x, _):
        score = model(x.requires_grad_())
        [slope] = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score.mean() + (slope.norm(dim=1) - 1).square().mean()

    return train(model, loss)


@case
def a_teacher_swapped_in_between_forward_and_backward(parallel):
    model = parallel(mlp())
    teacher = [torch.randn_like(each) for each in model.parameters()]

    def swap():
        for parameter, other in zip(model.parameters(), teacher, strict=True):
            own = parameter.detach().clone()
            parameter.data.copy_(other), other.copy_(own)

    def loss(x, _):
        student = model(x)
        swap()
        with torch.no_grad():
            wanted = model(x)
        swap()
        return F.mse_loss(student, wanted)

    return train(model, loss)
