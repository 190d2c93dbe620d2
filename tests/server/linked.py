"""A language model whose weights are read outside their own modules, trained beside a plain copy of it."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F

import paramserver


class Tied(nn.Module):
    """The head is the embedding, attention reads its projection itself, and the last layer is read first."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(600, 128)
        self.attention = nn.MultiheadAttention(128, 2, batch_first=True)
        self.register_buffer("offset", torch.zeros(128))
        self.layers = nn.Sequential(nn.Linear(128, 520), nn.Tanh(), nn.Linear(520, 128))

    def forward(self, ids):
        x = self.table(ids) + self.layers[2].weight[:, 0] + self.offset
        return F.linear(self.layers(self.attention(x, x, x)[0].mean(1)), self.table.weight / 8)


class Spare(Tied):
    """It has an exchange, and a tensor that changes on every step and is never read."""

    def __init__(self):
        super().__init__()
        self.norm, self.spare = nn.BatchNorm1d(600), nn.Parameter(torch.ones(100))

    def forward(self, ids):
        return self.norm(super().forward(ids))


def train(model, ids, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        # Long at rest, and then changed where nothing but reading it through can tell.
        model.offset.data[0] += step in (5, 7)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids), ids[:, 0])
        (loss + (model.spare.sum() if isinstance(model, Spare) else 0)).backward()
        if isinstance(model, Spare):
            # With no optimizer to watch, weights leave with the next call, and surely arrive during its forward.
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
        else:
            optimizer.step()
    return loss.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    model, ids, steps = (Spare if sys.argv[2:] else Tied)().double(), torch.randint(600, (16, 3)), int(sys.argv[1])
    plain = copy.deepcopy(model)
    result = {"loss": train(paramserver.parallel(model), ids, steps), "plain_loss": train(plain, ids, steps)}
    with torch.no_grad():
        result |= {"evaluated": model.eval()(ids), "evaluated_plainly": model.forward(ids)}
    torch.save(result | {"weights": model.state_dict(), "plain_weights": plain.state_dict()}, "result.pt")
