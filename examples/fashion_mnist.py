"""Classify Fashion-MNIST with an MLP, or with a network of two convolutions.

    paramserver run --workers 2 examples/fashion_mnist.py --model conv

Across machines, start the server, then paste the command that it prints on each of the others:

    paramserver server examples/fashion_mnist.py --model conv

Only the server needs the data: Debian's package dataset-fashion-mnist, or its four .gz files in `--data DIR`.
Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf: https://github.com/zalandoresearch/fashion-mnist
"""

import argparse
import gzip
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paramserver

PIXEL_MEAN, PIXEL_DEVIATION = 72.9, 90.0


def read_idx(path: Path, header_bytes: int) -> torch.Tensor:
    if not path.is_file():
        sys.exit(f"{path} is missing. Install Debian's dataset-fashion-mnist, or give its folder with --data DIR.")
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8, offset=header_bytes)


def load(folder: Path, part: str) -> TensorDataset:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", header_bytes=16)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz", header_bytes=8)
    return TensorDataset(images.view(-1, 1, 28, 28), labels.long())


def standardise(images: torch.Tensor) -> torch.Tensor:
    return (images - PIXEL_MEAN) / PIXEL_DEVIATION


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def conv() -> nn.Module:
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)),
    )
    # Pooling on a CPU is several times faster in this layout.
    return model.to(memory_format=torch.channels_last)


@torch.no_grad()
def accuracy(model: nn.Module, dataset: TensorDataset) -> float:
    model.eval()
    correct = sum((model(standardise(x)).argmax(1) == y).sum().item() for x, y in DataLoader(dataset, 250))
    model.train()
    return correct / len(dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=["mlp", "conv"], default="mlp")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), metavar="DIR")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--samples", type=int, default=60_000, help="train on only this many images")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    train_set = TensorDataset(*load(args.data, "train")[: args.samples])
    test_set = load(args.data, "t10k")
    loader = DataLoader(train_set, batch_size=128, shuffle=True)
    model = conv() if args.model == "conv" else mlp()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=3e-3, total_steps=args.epochs * len(loader), pct_start=0.15, anneal_strategy="linear"
    )

    model = paramserver.parallel(model)
    for epoch in range(args.epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(standardise(images)), labels, label_smoothing=0.05)
            loss.backward()
            optimizer.step()
            schedule.step()
            paramserver.log(loss=loss)
        print(f"Epoch {epoch + 1}: loss {loss.item():.3f}")
    print(f"Test accuracy: {accuracy(model, test_set):.2%}")


if __name__ == "__main__":
    main()
