"""A script that accumulates until `stop`, and waits in the middle of a step for as long as there is a file `hold`.

python holding.py SAMPLES [STEPS]
"""

import sys
from pathlib import Path

import torch
from torch import nn

import paramserver
from tests.harness import until
from tests.parallel.accumulating import WithLoss
from tests.parallel.comparing import batches, float64, sgd

SCRIPT, CALLS = Path(__file__), 8


@float64()
def train(parallel, samples, done, dropout=0.0):
    torch.manual_seed(0)
    model, steps = WithLoss(), 0
    model.net.insert(1, nn.Dropout(dropout))
    model, optimizer = parallel(model), sgd(model, 0.01)
    while not done(steps):
        for call, batch in enumerate(batches(CALLS, samples)):
            (model(*batch)["loss"] / (CALLS + steps % 3)).backward()
            if call == CALLS - 2 and (hold := Path("hold")).exists():
                print("holding", flush=True)
                until(lambda hold=hold: not hold.exists(), "the strike")
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    return {"steps": steps, "weights": model.state_dict()}


def assert_exact(lab, samples):
    ours = torch.load(lab.folder / "result.pt")
    plain = train(lambda model: model, samples, lambda steps: steps == ours["steps"])
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-9)


def main(samples, last=None):
    reports = []

    def parallel(model):
        reports.append(paramserver.parallel(model)._compiled_call_impl.report)
        return model

    def done(steps):
        print(f"step {steps}: {reports[0].spread} spread, {reports[0].replayed.total()} replayed", flush=True)
        return steps == last or Path("stop").exists()

    torch.save(train(parallel, samples, done, dropout=0.3 * bool(last)), "result.pt")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
