"""A script with several loops, for any loader, under paramserver or in plain PyTorch."""

import itertools
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler, WeightedRandomSampler


class Plain:
    version = 0

    def __init__(self, model, optimizer, step_scheduler, **_):
        self.optimizer, self.scheduler = optimizer, step_scheduler

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    epochs = steps = range

    def batches(self, loader, limit=None):
        self.total = self.samples = 0
        for batch in itertools.islice(loader, limit):
            self.size = len(batch)
            yield batch

    def step(self, loss):
        self.total, self.samples = self.total + loss.item() * self.size, self.samples + self.size
        self.loss = self.total / self.samples
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.version += 1


class Rows(Dataset):
    def __init__(self, augmented=False):
        self.rows, self.augmented = torch.arange(48).double().square().sin().view(12, 4), augmented

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = torch.rand(()).item() + np.random.rand() + random.random() if self.augmented else 0
        return self.rows[int(index)] + noise


class Reshuffles(Sampler):
    """Each order depends on the one before, on a count, and on a generator. Its indices are strings."""

    def __init__(self):
        self.keys, self.draws, self.random = list(map(str, range(12))), 0, np.random.default_rng(1)

    def __len__(self):
        return 12

    def __iter__(self):
        self.random.shuffle(self.keys)
        self.draws += 1
        return iter(self.keys[self.draws % 12 :] + self.keys[: self.draws % 12])


class Reverses(DataLoader):
    passes = 0

    def __iter__(self):
        self.passes += 1
        batches = list(super().__iter__())
        yield from batches[::-1] if self.passes % 3 else batches[1:]


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


def always(loader):
    return lambda stage: loader


def twins():
    """Two generators that only their names tell apart."""
    loaders = [DataLoader(Rows(), 4, shuffle=True, generator=seeded()) for _ in range(2)]
    return lambda stage: loaders[stage > 1]


def one_generator():
    generator = seeded()
    return lambda stage: DataLoader(Rows(), 4, shuffle=True, generator=generator)


def in_processes(augmented, count, **options):
    return always(DataLoader(Rows(augmented), 4, shuffle=True, num_workers=count, **options))


LOADERS = {
    "plain": lambda: always(DataLoader(Rows(), 4, shuffle=True)),
    "generator": lambda: always(DataLoader(Rows(), 4, shuffle=True, generator=seeded())),
    "twins": twins,
    "new loaders with one generator": one_generator,
    "new generators with one seed": lambda: lambda stage: DataLoader(Rows(), 4, shuffle=True, generator=seeded()),
    "weighted": lambda: always(DataLoader(Rows(), 4, sampler=WeightedRandomSampler([1] * 12, 12, generator=seeded()))),
    "own sampler": lambda: always(DataLoader(Rows(), 4, sampler=Reshuffles())),
    "own __iter__": lambda: always(Reverses(Rows(), 4, shuffle=True)),
    "persistent": lambda: in_processes(False, 1, persistent_workers=True),
    "augmented": lambda: always(DataLoader(Rows(True), 4, shuffle=True)),
    "augmented in processes": lambda: in_processes(True, 2),
    "augmented in persistent processes": lambda: in_processes(True, 2, persistent_workers=True),
}


def train(join, kind, moment=lambda where: None, *, alone=True, **settings):
    """Returns the weights. `moment` is called wherever the script could be stopped.

    Only alone may a turn draw random numbers and change the state.
    """
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    middle = [nn.BatchNorm1d(4), nn.Dropout(0.2)] if alone else []
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), *middle, nn.Linear(4, 4), nn.Linear(4, 1)).double()
    first, second, last = model[0], model[-2], model[-1]
    optimizer = torch.optim.Adam(last.named_parameters("last"), 0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    loader_for, noise = LOADERS[kind](), np.random.default_rng(2)
    validation = DataLoader(Rows(), 12, num_workers=1, persistent_workers=True) if "persistent" in kind else []
    state = {"begun": 0, "average": torch.zeros(1, 4).double(), "losses": []}

    def one_pass(stage, stop_at=None):
        loader = loader_for(stage)
        for batch in run.batches(loader):
            if alone:
                state["begun"] += 1
                batch = batch + noise.random() / state["begun"]
            loss = (model(batch[:, :3]) - batch[:, 3:]).square().mean()
            loss.backward()
            moment("before a step")
            run.step(loss)
            model.zero_grad()
            moment("after a step")
            if alone:
                state["average"].lerp_(last.weight.detach(), 0.1)
                if run.version == stop_at:
                    break
        state["losses"].append(run.loss)
        moment("after a loop")

    def unfreeze(name, layer):
        optimizer.add_param_group({"params": layer.named_parameters(name), "lr": 0.01})

    with join(model, optimizer, step_scheduler=scheduler, state=state, **settings) as run:
        # The whole order is drawn at once, so after a `break` only some loaders are where plain PyTorch leaves them.
        one_pass(0, stop_at=2 if kind in ("plain", "augmented", "own sampler", "persistent") else None)
        for epoch in run.epochs(3):
            moment("before a loop")
            if epoch:
                unfreeze(f"layer {epoch}", (second, first)[epoch - 1])
            one_pass(1)
            list(validation)
            moment("after validating")
        with torch.no_grad():
            last.weight.mul_(0.9)
        for epoch in run.epochs(5):
            one_pass(2)
            if epoch == 0:
                one_pass(3)
            if epoch == 1 and getattr(run, "is_server", True):
                break
        moment("between stages")
        one_pass(4)
    return dict(model.state_dict()) | {"average": state["average"], "losses": torch.tensor(state["losses"]).double()}
