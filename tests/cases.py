"""Training jobs, each of which can run under paramserver (see train_case.py) or in plain PyTorch, in float64."""

from functools import partial
from pathlib import Path
from types import MappingProxyType

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

SCRIPT = Path(__file__).with_name("train_case.py")


class Case:
    """SGD with momentum, a schedule and clipping. Its last batch has 3 samples."""

    epochs, samples, batch_size, width = 3, 51, 12, 16
    clip_norm, max_share = 0.5, None
    settings = MappingProxyType({})
    run = None
    """None in plain PyTorch."""

    @classmethod
    def argv(cls):
        return [SCRIPT, f"{cls.__module__}:{cls.__name__}"]

    def __init__(self):
        torch.manual_seed(0)
        self.model = self.make_model()
        self.optimizers = self.make_optimizers()
        self.scheduler = self.make_scheduler()
        self.loader = self.make_loader()

    def make_model(self):
        return nn.Sequential(nn.Linear(6, self.width), nn.Tanh(), nn.Linear(self.width, 3)).double()

    def make_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)]

    def make_scheduler(self):
        return torch.optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.98)

    def make_dataset(self):
        x = torch.randn(self.samples, 6, dtype=torch.float64)
        return TensorDataset(x, x[:, :3].argmax(1))

    def make_loader(self):
        return DataLoader(self.make_dataset(), self.batch_size, shuffle=True)

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def backward(self, batch):
        """Returns the arguments of run.step."""
        loss = self.loss(*batch)
        loss.backward()
        return {"loss": loss}

    def before_epoch(self, epoch):
        """Runs on every machine."""

    def after_epoch(self, epoch):
        """Runs on the server only."""


def reference(case_type):
    """What plain PyTorch makes of the case: its weights, and each epoch's mean loss."""
    case, losses = case_type(), []
    for epoch in range(case.epochs):
        case.before_epoch(epoch)
        total = weight = 0.0
        for batch in case.loader:
            case.model.zero_grad()
            report = case.backward(batch)
            count = float(report.get("weight", len(batch[0])))
            total, weight = total + report["loss"].item() * count, weight + count
            if case.clip_norm:
                nn.utils.clip_grad_norm_(case.model.parameters(), case.clip_norm)
            for optimizer in case.optimizers:
                optimizer.step()
            if case.scheduler:
                case.scheduler.step()
        losses.append(total / weight)
        case.after_epoch(epoch)
    return {"weights": case.model.state_dict(), "losses": losses}


def result(lab):
    return torch.load(lab.folder / "result.pt")


def assert_matches_reference(lab, case_type, tolerance=1e-9):
    ours, theirs = result(lab), reference(case_type)
    torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=tolerance)
    torch.testing.assert_close(ours["losses"], theirs["losses"], rtol=0, atol=tolerance)
    start = case_type().model.state_dict()
    assert any(not torch.equal(start[name], weight) for name, weight in ours["weights"].items())


class Momentum(Case):
    pass


class AdamW(Case):
    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=0.02)]

    def make_scheduler(self):
        steps = self.epochs * -(-self.samples // self.batch_size)
        return torch.optim.lr_scheduler.OneCycleLR(self.optimizers[0], 0.02, total_steps=steps)


class Large(AdamW):
    """Its tensors take several chunks, or shared memory."""

    def make_model(self):
        # Drawn in float32, the first weights would round differently on Windows.
        linear = partial(nn.Linear, dtype=torch.float64)
        return nn.Sequential(linear(6, 256), nn.Tanh(), linear(256, 256), nn.Tanh(), linear(256, 3))
