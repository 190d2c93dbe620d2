"""A network that picks a branch for each input: a calculator with one small network for each operation.

    paramserver run --workers 2 examples/branches.py

Multiplication is rare, so its branch often has a gradient on one worker only, or on none. That needs no setting:
a branch that no worker used is left alone, with its optimizer state, as it is in one process.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paramserver

OPERATIONS = {"add": torch.add, "maximum": torch.maximum, "multiply": torch.mul}
FREQUENCIES = torch.tensor([0.49, 0.49, 0.02])


class Calculator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in OPERATIONS)

    def forward(self, operations: torch.Tensor, operands: torch.Tensor) -> torch.Tensor:
        answers = operands.new_zeros(len(operands))
        for operation in operations.unique().tolist():
            chosen = operations == operation
            answers[chosen] = self.branches[operation](operands[chosen]).squeeze(-1)
        return answers


def exercises(count: int) -> TensorDataset:
    operations = FREQUENCIES.multinomial(count, replacement=True)
    operands = 2 * torch.rand(count, 2) - 1
    results = torch.stack([function(*operands.T) for function in OPERATIONS.values()])
    return TensorDataset(operations, operands, results[operations, torch.arange(count)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    # Drawn before `join` and from a fixed seed, so that every machine holds the same exercises.
    torch.manual_seed(0)
    train_set, test_set = exercises(10_000), exercises(10_000)
    loader = DataLoader(train_set, batch_size=64, shuffle=True)
    model = Calculator()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))

    run = paramserver.join(model, optimizer, step_scheduler=schedule)
    for _ in run.epochs(args.epochs):
        for operations, operands, results in run.batches(loader):
            loss = F.mse_loss(model(operations, operands), results)
            loss.backward()
            run.step(loss)

    operations, operands, results = test_set.tensors
    errors = (model(operations, operands) - results).abs()
    for operation, name in enumerate(OPERATIONS):
        print(f"Mean error of {name}: {errors[operations == operation].mean():.4f}")


if __name__ == "__main__":
    main()
