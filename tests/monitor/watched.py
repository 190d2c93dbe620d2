"""A run to look at from outside. It goes on until the test lets it end, or until `--epochs` are done."""

import argparse
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import paramserver
from paramserver.monitor import pace

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10_000)
parser.add_argument("--steps", type=int, default=20, help="in an epoch")
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--width", type=int, default=4, help="the model has 4 * width * width bytes")
parser.add_argument("--compute", type=float, default=0.01, help="seconds a share")
parser.add_argument("--per-sample", type=float, default=0, help="seconds on top of that")
parser.add_argument("--load", type=float, default=0, help="seconds a share")
parser.add_argument("--update", type=float, default=0, help="seconds that the optimizer takes")
parser.add_argument("--metric", default="accuracy")
parser.add_argument("--chatty", action="store_true")
parser.add_argument("--stalled-after", type=float, default=pace.STALLED_AFTER)
args = parser.parse_args()
pace.STALLED_AFTER = args.stalled_after


def collate(indices):
    time.sleep(args.load)
    return torch.randn(len(indices), args.width)


torch.manual_seed(0)
model = torch.nn.Linear(args.width, args.width, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
optimizer.register_step_post_hook(lambda *_: time.sleep(args.update))
loader = DataLoader(range(args.batch * args.steps), args.batch, collate_fn=collate)

run = paramserver.join(model, optimizer)
for epoch in run.epochs(args.epochs):
    for x in run.batches(loader):
        loss = model(x).square().mean()
        loss.backward()
        time.sleep(args.compute + args.per_sample * len(x))
        if args.chatty and run.version % 10 == 5:
            print(f"worker at {run.version}")
        while Path("stuck").exists():
            time.sleep(0.01)
        run.step(loss, **{args.metric: 0.5}, undefined=float("nan"))
    paramserver.log(**{f"val {args.metric}": epoch / 4})
    if run.is_server:
        print(f"epoch {epoch} done")
        while Path("evaluate").exists():
            Path("evaluating").touch()
            time.sleep(0.01)
        if Path("fail").exists():
            raise RuntimeError(Path("fail").read_text())
        if Path("stop").exists():
            break
