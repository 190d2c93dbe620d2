"""A worker that is a program of its own. It needs the data and a model of the same shape, but no optimizer.

    PARAMSERVER_SERVER=HOST:PORT PARAMSERVER_TOKEN=TOKEN python examples/separate/worker.py

Take the address and the token from what server.py prints. The `paramserver worker` command printed there works too,
with this file as its SCRIPT.
"""

import torch.nn.functional as F
from torch import nn

import paramserver
from paramserver.demo.train import load_digits


def main() -> None:
    train_set, _ = load_digits()
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    with paramserver.Worker(model) as worker:
        while (share := worker.pull()) is not None:
            images, labels = train_set[share.indices]
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            worker.push(loss)


if __name__ == "__main__":
    main()
