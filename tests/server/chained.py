"""A run on a slow LAN that trains until it is told to stop, under either front, and workers that fail on request.

python chained.py join|parallel            the script
python chained.py worker FRONT ARGS...     a worker that obeys the file `fault`
"""

import logging
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import paramserver
from paramserver.server.peer import Peer
from tests.harness import until

SCRIPT = Path(__file__)


class Net(nn.Module):
    """Two buckets under `parallel`. The last layer is read before its turn, and one tensor never has a gradient."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(12, 32, sparse=True)
        self.layers = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 192))
        self.attention = nn.MultiheadAttention(64, 2, batch_first=True)
        self.head = nn.Linear(64, 32)
        self.unused = nn.Linear(2, 2)

    def forward(self, ids):
        x = self.layers(self.table(ids) + self.head.bias).view(-1, 3, 64)
        return self.head(self.attention(x, x, x)[0].mean(1))


def experiment():
    torch.manual_seed(0)
    model, ids = Net().double(), torch.arange(48) % 12
    return model, torch.optim.SGD(model.parameters(), 0.05), DataLoader(TensorDataset(ids, ids * 2), 24)


def plain(model, optimizer, loader, done):
    steps = 0
    while not done(steps):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            steps += 1
            print("step", steps)
    return steps


def train(front):
    logging.getLogger("paramserver").setLevel(logging.DEBUG)
    if Path("packing-differs").exists():
        # As on links that are about as quick as packing is.
        Peer.packs = property(lambda peer: bool(peer.id % 2), lambda *_: None)
    model, optimizer, loader = experiment()
    if front == "parallel":
        steps = plain(paramserver.parallel(model, strict=False), optimizer, loader, lambda _: Path("stop").exists())
    else:
        run = paramserver.join(model, optimizer)
        for _ in run.epochs(None):
            for x, y in run.batches(loader):
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                run.step(loss)
            print("step", run.version)
            if run.is_server and Path("stop").exists():
                break
        steps = run.version
    torch.save({"steps": steps, "weights": model.state_dict()}, "result.pt")


def assert_exact(lab):
    ours = torch.load(lab.folder / "result.pt")
    model, optimizer, loader = experiment()
    plain(model, optimizer, loader, lambda steps: steps == ours["steps"])
    torch.testing.assert_close(ours["weights"], model.state_dict(), rtol=0, atol=1e-9)


def strike(member, phase, bucket):
    """In the middle of a bucket, if the test has asked that of this place in the chain."""
    asked = Path(f"fault-{phase}-{member._link and member._link.place}")
    if not (bucket and bucket.missing and bucket.filled and asked.exists()):
        return
    fault = asked.read_text()
    asked.rename(f"struck-{os.getpid()}")
    if fault == "cable":
        until(lambda: not Path(f"struck-{os.getpid()}").exists(), "the cable to be pulled")
    elif fault == "corrupt":
        bucket.data[:64] = b"\xff" * 64
    else:
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)


def work(front, address, secret, name):
    from paramserver.launch import cli
    from paramserver.protocol.transport.transfers import Channel
    from paramserver.worker.chain_member import ChainMember

    members, make, pass_on, spend = [], ChainMember.__init__, ChainMember.pass_on, Channel._piece

    def remember(self, *arguments):
        make(self, *arguments)
        members.append(self)

    def passing_on(self, incoming):
        if incoming.message.chain is not None:
            strike(self, "forward", incoming.bucket)
        pass_on(self, incoming)

    def sending(self, bucket, start, end):
        member = members[-1]
        if start and member._sum and bucket.packed is None and self is member._towards_server():
            strike(member, "sum", type(bucket)([], bucket.data[start:], missing=1))
        return spend(self, bucket, start, end)

    ChainMember.__init__, ChainMember.pass_on, Channel._piece = remember, passing_on, sending
    rest = ["--token", secret, str(SCRIPT), front] if front == "join" else ["--trust", secret, "--once"]
    sys.exit(cli.main(["worker", "--server", address, "--name", name, *rest]))


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1] == "worker" else train(sys.argv[1])
