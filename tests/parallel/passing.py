"""Batches as people pass them: lists of images and of targets, tuples of those, mappings that are written, graphs."""

import random
from collections import UserDict

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests.parallel.comparing import Table, batches, mlp, plain, train

case = Table()


class Detector(nn.Module):
    def __init__(self, channels=3):
        super().__init__()
        self.conv, self.head = nn.Conv2d(channels, 6, 3), nn.Linear(6, 4)

    def forward(self, images, targets=None):
        boxes = [self.head(self.conv(image).mean((1, 2))) for image in images]
        if targets is None:
            return [{"boxes": box.expand(image.shape[1] - 5, 4)} for box, image in zip(boxes, images, strict=True)]
        errors = [(box - target["boxes"]).square().mean() for box, target in zip(boxes, targets, strict=True)]
        return {"box": torch.stack(errors).mean()}


def scenes(count, kind=list, channels=3, alike=False):
    images = [torch.randn(channels, 6 + number * (not alike), 8) for number in range(count)]
    return kind(images), kind({"boxes": torch.rand(random.randint(1, 4), 4), "id": torch.tensor(7)} for _ in images)


def detect(parallel, count, channels=3, **how):
    model = parallel(Detector(channels))
    trained = train(
        model, lambda *batch: model(*batch)["box"], [scenes(count, channels=channels, **how) for _ in "abcd"]
    )
    with torch.no_grad():
        return trained, model(scenes(count, channels=channels, **how)[0])


@case
def lists_of_images_and_of_targets(parallel):
    return detect(parallel, 9)


@case
def tuples_of_images_and_of_targets(parallel):
    return detect(parallel, 9, kind=tuple)


@case
def as_many_images_as_each_has_channels(parallel):
    return detect(parallel, 6, channels=6, alike=True)


@case
def images_with_one_channel(parallel):
    return detect(parallel, 6, channels=1)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, features):
        features["tokens"] = self.net(features["x"])
        features.update(sentence=features["tokens"].tanh(), modality="text")
        features.pop("spent", None)
        return features


def write_into(parallel, kind):
    model, seen = parallel(Features()), []

    def loss(x, y):
        features = kind(x=x, spent=y, sentence=None)
        assert model(features) is features and features["x"] is x and features["modality"] == "text"
        assert list(features) == ["x", "sentence", "tokens", "modality"]
        seen.append(features["tokens"].detach())
        return F.cross_entropy(features["sentence"], y)

    return train(model, loss), seen


@case
def a_dict_that_the_model_writes_into(parallel):
    return write_into(parallel, dict)


@case
def a_mapping_that_the_model_writes_into(parallel):
    return write_into(parallel, UserDict)


@case
def a_mapping_that_is_written_and_not_returned(parallel):
    net = mlp()

    def fill(x, *, into):
        into["logits"] = net(x)

    def loss(x, y):
        found = {}
        assert spread(x, into=found) is None
        return F.cross_entropy(found["logits"], y)

    spread = parallel(fill)
    return train(net, loss)


@case
def a_mapping_that_is_written_under_accumulation(parallel):
    model = parallel(Features())
    for x, y in batches(6):
        F.cross_entropy(model({"x": x})["sentence"], y).backward()
    return [each.grad for each in model.parameters()]


@case(stays="changes its argument")
def a_count_in_a_mapping_is_not_a_shares_to_keep(parallel):
    net, counts = mlp(), {"samples": 0}

    def count(x, counts):
        counts["samples"] += len(x)
        return net(x)

    spread = parallel(count)
    return train(net, lambda x, y: F.cross_entropy(spread(x, counts), y)), counts


class Graphs(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x, edges, graph):
        hidden = x.index_add(0, edges[1], self.message(x)[edges[0]]).tanh()
        return self.head(hidden.new_zeros(int(graph.max()) + 1, 4).index_add(0, graph, hidden))


@case(stays="as a graph's edges do")
def graphs_that_are_joined_into_one(parallel):
    model = parallel(Graphs())
    edges = [torch.cat([torch.randint(5, (2, 7)) + 5 * n for n in range(6)], 1) for _ in range(8)]
    data = [(torch.randn(30, 4), each, torch.arange(30) // 5) for each in edges]
    return train(model, lambda *batch: model(*batch).square().mean(), data)


@case
def a_condition_by_torch_cond(parallel):
    net, alone = mlp(), parallel is plain

    def forward(x, flag):
        if alone:
            return net(x).sin() if flag else net(x).cos()
        return torch.cond(flag, lambda h: h.sin(), lambda h: h.cos(), (net(x),))

    spread = parallel(forward)
    data = [(*batch, torch.tensor(at % 2 == 0)) for at, batch in enumerate(batches(6))]
    return train(net, lambda x, y, flag: F.cross_entropy(spread(x, flag), y), data)


@case
def draws_from_random_and_numpy_for_each_sample(parallel):
    """The draws are each share's own, so they must not reach the result."""
    net = mlp()

    def forward(x):
        noise = torch.tensor([random.random() for _ in x]) + torch.from_numpy(np.random.rand(len(x)))
        return net(x) + 1e-12 * noise[:, None]

    spread = parallel(forward)
    return train(net, lambda x, y: F.cross_entropy(spread(x), y))
