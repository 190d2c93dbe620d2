"""A server that is a program of its own. It holds the weights, the optimizer and the order of the data.

    python examples/separate/server.py --min-workers 2

It prints its address and token. Give them to worker.py, on each of the other machines.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader

import paramserver
from paramserver.demo.train import load_digits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bind", default="0.0.0.0:5555", metavar="HOST:PORT")
    parser.add_argument("--min-workers", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    torch.manual_seed(0)
    train_set, test_set = load_digits()
    loader = DataLoader(train_set, batch_size=64, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    with paramserver.Server(model, optimizer, bind=args.bind, min_workers=args.min_workers) as server:
        for epoch in server.epochs(args.epochs):
            server.serve(loader)
            print(f"Epoch {epoch + 1}: loss {server.loss:.3f} after {server.version} updates")

    images, labels = test_set.tensors
    print(f"Test accuracy: {(model(images).argmax(1) == labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
