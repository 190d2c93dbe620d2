"""A short benchmark for a machine with a GPU: python -m benchmarks.gpu. It needs no network, no root and no data."""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn

import paramserver
from benchmarks.ordinary import WORKLOADS
from benchmarks.results import ROOT
from benchmarks.tables import table
from paramserver.protocol.tensors import devices

BATCHES: dict[str, Callable[[int], list[Tensor]]] = {
    "lora": lambda size: [torch.randint(2048, (size, 128))],
    "resnet-18": lambda size: [torch.randn(8 * size, 3, 32, 32), torch.randint(10, (8 * size,))],
}
SET_UPS = {"no worker": (None, 0), "a second process on the GPU": (None, 1), "a CPU server": ("cpu", 1)}
"""The server's device if it is not the GPU, and the workers on the GPU."""
WITHIN = 1.03
TURN = 4
"""Steps."""


def take_turns(name: str, device: torch.device, size: int, seconds: float) -> dict[str, float]:
    """The plain loop and the same loop with the one line, on the same batches."""
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    plain = workload.build().to(device)
    models: list[nn.Module] = [plain, paramserver.parallel(copy.deepcopy(plain))]
    optimizers = [workload.optimizer([p for p in each.parameters() if p.requires_grad]) for each in models]
    turns: list[list[float]] = [[], []]
    losses, end = [0.0, 0.0], time.perf_counter() + seconds
    while len(turns[0]) < 2 or time.perf_counter() < end:
        batches = [[each.to(device) for each in BATCHES[name](size)] for _ in range(TURN)]
        for side, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            began = devices.now(device)
            for batch in batches:
                (loss := workload.loss(model, batch)).backward()
                optimizer.step()
                optimizer.zero_grad()
            turns[side].append((devices.now(device) - began) / TURN)
            losses[side] = loss.item()
    # The first half has the warm-up, the checks and the worker's trial.
    alone, ours = (each[len(each) // 2 :] for each in turns)
    ratio = median(a / b for a, b in zip(ours, alone, strict=True))
    return {"ms": 1000 * median(alone), "ratio": ratio, "plain_loss": losses[0], "loss": losses[1]}


def _row(name: str, set_up: str, options: argparse.Namespace) -> list[str]:
    device, workers = SET_UPS[set_up]
    with tempfile.TemporaryDirectory() as folder:
        script, result = Path(folder, "turns.py"), Path(folder, "result.json")
        script.write_text("from benchmarks import gpu\ngpu.main()\n")
        command = [sys.executable, "-m", "paramserver", "run", "--workers", workers, "--device", options.device]
        command += ["--page", "off", "--run-dir", folder, script, "--turns", name, result]
        command += ["--device", device or options.device, "--size", options.size, "--seconds", options.seconds]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        subprocess.run(list(map(str, command)), cwd=folder, env=environment, check=True, timeout=600)
        found = json.loads(result.read_text())
    verdict = "met" if found["ratio"] <= WITHIN else "MISSED"
    losses = f"{found['loss']:.4f} / {found['plain_loss']:.4f}"
    return [name, set_up, f"{found['ms']:.1f} ms", f"{found['ratio']:.3f}", verdict, losses]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="the GPU; default: %(default)s")
    parser.add_argument("--size", type=int, default=16, help="passages in a batch, or an eighth of its images")
    parser.add_argument("--seconds", type=float, default=15, help="for each row; default: %(default)s")
    parser.add_argument("--turns", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.turns:
        name, result = options.turns
        Path(result).write_text(
            json.dumps(take_turns(name, torch.device(options.device), options.size, options.seconds))
        )
        return
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA GPU. Name another device with --device.")
    rows = [_row(name, set_up, options) for name in BATCHES for set_up in SET_UPS]
    headings = ["Model", "Set-up", "Plain step on the server", "Of that time", f"At most {WITHIN}", "Loss / plain"]
    print(f"\n{devices.stream_of(torch.device(options.device))}, torch {torch.__version__}\n\n{table(headings, rows)}")


if __name__ == "__main__":
    main()
