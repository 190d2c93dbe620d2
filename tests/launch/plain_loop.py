"""A plain loop plus one line, with its model in a module beside it, which no worker can import."""

import json
import re

import torch

from paramserver.protocol.transport.addresses import server_address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.status_client import StatusClient
from tests.harness import until

NETWORK = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self, width, noisy):
            super().__init__()
            middle = [nn.BatchNorm1d(width), nn.Dropout(0.3)] if noisy else []
            self.body = nn.Sequential(nn.Linear(6, width), *middle, nn.Tanh(), nn.Linear(width, width))
            self.head = nn.Linear(width, 3)

        def forward(self, x):
            return self.head(torch.{activation}(self.body(x)))
"""

SCRIPT = """
    import json, os, sys, time, torch, paramserver
    from pathlib import Path
    from network import Net

    how = json.loads(Path("how.json").read_text())
    plain = sys.argv[1:] == ["plain"]
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    model = Net(how.get("width", 16), how.get("noisy"))
    x = torch.randn(60, 6)
    loader = torch.utils.data.DataLoader(list(zip(x, x[:, :3].argmax(1))), 20, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if not plain:
        model = paramserver.parallel(model, strict=True, **how.get("settings", {}))
        print("ranks", os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS"))

    def backward(step, x, y):
        loss = torch.nn.functional.cross_entropy(model(x), y)
        if step in how.get("pauses", ()) and not plain:
            print("paused at", step, flush=True)
            while not Path(f"go-{step}").exists():
                time.sleep(0.01)
        loss.backward()
        return loss

    if "join" in how and not plain:
        run = paramserver.join(model, optimizer, **how["join"])
        for epoch in run.epochs(4):
            for batch in run.batches(loader):
                assert run.is_server and len(batch[0]) == 20
                run.step(backward(run.version, *batch))
    else:
        for step, batch in enumerate(batch for epoch in range(4) for batch in loader):
            optimizer.zero_grad()
            backward(step, *batch)
            optimizer.step()
    torch.save(model.state_dict(), "plain.pt" if plain else "result.pt")
"""
STEPS = 12


def write(lab, activation="relu", **how):
    """The script's name. It stops between forward and backward at each step in `pauses`, until `go`."""
    (lab.folder / "how.json").write_text(json.dumps(how))
    lab.script(NETWORK.format(activation=activation), "network.py")
    return lab.script(SCRIPT)


def go(lab, step):
    (lab.folder / f"go-{step}").touch()


def take_result(lab):
    path = lab.folder / "result.pt"
    weights = torch.load(path)
    path.unlink()
    return weights


def assert_matches_plain_pytorch(lab):
    lab.start("python", "train.py", "plain").finish()
    torch.testing.assert_close(take_result(lab), torch.load(lab.folder / "plain.pt"), rtol=0, atol=1e-9)


def spread(output):
    """From the server's last words: how many calls were spread, and the workers' part of their samples in percent."""
    found = re.search(r"Net: (\d+) of \d+ calls spread, and workers computed (\d+)%", output)
    assert found, output
    return int(found[1]), int(found[2])


def status_when(server, condition):
    """The status of a server on loopback, once it meets the condition."""
    with StatusClient(server_address(server.address), Keys.from_key(server.key), patience=60) as client:
        return until(lambda: condition(status := client.status()[1]) and status, lambda: server.output)
