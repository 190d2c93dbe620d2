"""Read handwritten digits. This is an ordinary paramserver script: `paramserver demo` runs it with two workers.

The data is by E. Alpaydin and C. Kaynak, under CC BY 4.0: see digits-license.txt.
"""

import argparse
from importlib.resources import files

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paramserver

TEST_SAMPLES = 360


def load_digits() -> tuple[TensorDataset, TensorDataset]:
    """Return a training set and a test set."""
    table = np.loadtxt(str(files("paramserver.demo") / "digits.csv.gz"), delimiter=",", dtype=np.int64)
    rows = torch.from_numpy(table)[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    digits = TensorDataset(rows[:, :64] / 16, rows[:, 64])
    return TensorDataset(*digits[TEST_SAMPLES:]), TensorDataset(*digits[:TEST_SAMPLES])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    torch.manual_seed(0)
    train_set, test_set = load_digits()
    loader = DataLoader(train_set, batch_size=128, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    model = paramserver.parallel(model)
    for epoch in range(args.epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            paramserver.log(loss=loss)
        with torch.no_grad():
            images, labels = test_set.tensors
            accuracy = (model(images).argmax(1) == labels).float().mean()
        paramserver.log(test_accuracy=accuracy)
        print(f"Epoch {epoch + 1}: loss {loss.item():.3f}, accuracy {accuracy:.1%}")
    print(f"Test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
