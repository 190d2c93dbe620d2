"""Serving from a cell of a real Jupyter kernel."""

import re
import socket

import pytest
from jupyter_client.manager import start_new_kernel

from tests.harness import DEADLINE

LOOP = """
import time, torch, paramserver
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=8)
with paramserver.join(model, torch.optim.SGD(model.parameters(), lr=0.1), **SETTINGS) as run:
    for epoch in run.epochs(EPOCHS):
        for x in run.batches(loader):
            loss = model(x).square().mean()
            loss.backward()
            time.sleep(0.01)
            run.step(loss)
        print("epoch", epoch, "version", run.version, flush=True)
"""


class Notebook:
    def __init__(self, folder):
        self.manager, self._client = start_new_kernel(startup_timeout=DEADLINE, cwd=folder)

    def begin(self, cell):
        self.output, self._idle = "", False
        self._cell = self._client.execute(cell)

    def _read(self):
        message = self._client.get_iopub_msg(timeout=DEADLINE)
        if message["parent_header"].get("msg_id") == self._cell:
            content = message["content"]
            self.output += content.get("text", "") + content.get("ename", "")
            self._idle = content.get("execution_state") == "idle"

    def wait_for(self, pattern):
        while not (found := re.search(pattern, self.output)):
            assert not self._idle, self.output
            self._read()
        return found

    def finish(self):
        while not self._idle:
            self._read()
        return self.output

    def close(self):
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("notebook"))
    # Forking after this would hang.
    notebook.begin("import torch; torch.set_num_threads(2); torch.randn(500, 500) @ torch.randn(500, 500);")
    assert not notebook.finish()
    yield notebook
    notebook.close()


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serve(notebook, port, epochs, **settings):
    """Returns the options of the command that it prints."""
    settings |= {"role": "server", "bind": f"127.0.0.1:{port}"}
    notebook.begin(f"SETTINGS, EPOCHS = {settings}, {epochs}\n{LOOP}")
    return notebook.wait_for(r"paramserver worker (.*) SCRIPT")[1].split()


def worker(lab, options):
    return lab.start("paramserver", "worker", *options, lab.script(f"SETTINGS, EPOCHS = {{}}, None\n{LOOP}"))


def test_one_cell_serves_two_runs_with_one_command(lab, notebook, port):
    commands = []
    for _ in range(2):
        commands.append(serve(notebook, port, 2))
        worker(lab, commands[-1]).finish()
        assert "epoch 1 version 10\nparamserver: To see" in notebook.finish()
    assert commands[0] == commands[1]
    socket.create_server(("127.0.0.1", port)).close()
    assert notebook.manager.is_alive()


@pytest.mark.parametrize("resumes", [False, True])
def test_workers_carry_on_when_an_interrupted_cell_is_run_again(lab, notebook, port, resumes):
    settings = {"run_dir": "kept"} if resumes else {}
    process = worker(lab, serve(notebook, port, None, **settings))
    notebook.wait_for("epoch 1 ")
    notebook.manager.interrupt_kernel()
    output = notebook.finish()
    assert "KeyboardInterrupt" in output and "To resume, start again with run_dir='" in output
    process.wait_for("Lost the server")
    epochs = len(re.findall(r"epoch \d+ version", output)) + 2
    serve(notebook, port, epochs, **settings)
    output = notebook.finish()
    assert f"epoch {epochs - 1} version {5 * epochs}\nparamserver: To see" in output
    assert ("epoch 0 version 5" in output, "a new run with the same token" in output) == (not resumes, not resumes)
    process.finish()


PARALLEL = """
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).ACTIVATION()

torch.manual_seed(0)
model, plain, x = Net(4, 2).double(), Net(4, 2).double(), torch.randn(8, 4).double()
plain.load_state_dict(model.state_dict())
model = paramserver.parallel(model, role="server", bind="127.0.0.1:PORT", min_workers=1, shares="even", strict=True)
for step in range(STEPS):
    for each in (model, plain):
        each.zero_grad()
        each(x).square().mean().backward()
    print("step", step, torch.allclose(model.weight.grad, plain.weight.grad, rtol=0, atol=1e-9), flush=True)
print("by workers", model._compiled_call_impl.report.by_workers)
"""


def test_a_parallel_cell_is_interrupted_edited_and_run_again_with_the_same_worker(lab, notebook, port):
    def begin(activation, steps):
        cell = PARALLEL.replace("ACTIVATION", activation).replace("PORT", str(port)).replace("STEPS", str(steps))
        notebook.begin(f"import torch, paramserver\n{cell}")

    begin("tanh", 10**9)
    options = notebook.wait_for(r"paramserver worker (.*)\n")[1].split()
    process = lab.start("paramserver", "worker", *options, "--once")
    notebook.wait_for("step 5 True")
    notebook.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in notebook.finish() and "False" not in notebook.output
    notebook.begin('paramserver.parallel(plain, role="server", workers=1)')
    assert notebook.finish() == "UsageError"
    begin("sin", 3)
    assert notebook.finish().endswith("step 0 True\nstep 1 True\nstep 2 True\nby workers 12\n")
    notebook.begin("from paramserver.parallel import startup; startup.current.close(None)")
    notebook.finish()
    assert process.finish().count("Joined the run") == 1
