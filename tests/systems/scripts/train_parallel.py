"""Trains a model with `parallel` and its copy without, and leaves both in result.pt."""

import copy

import torch
from network import Network
from torch.nn import functional as F

import paramserver


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x in data:
        optimizer.zero_grad()
        F.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        optimizer.step()
    return model.state_dict()


torch.manual_seed(0)
data = torch.randn(8, 24, 6, dtype=torch.float64)
model = Network().double()
plain = trained(copy.deepcopy(model))
torch.save({"plain": plain, "parallel": trained(paramserver.parallel(model, strict=True))}, "result.pt")
