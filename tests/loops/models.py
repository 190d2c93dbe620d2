"""Jobs that train when done right, and that other tests misuse."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.cases import Case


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
