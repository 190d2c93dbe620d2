"""A run that a test holds at a chosen update, to do something to its processes."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from paramserver.protocol.transport import shared_memory
from tests import cases
from tests.cases import Large
from tests.harness import until


class Gated(Large):
    """A run that a test can hold at any version, and in which each sample leaves a trace of being counted."""

    epochs, samples, batch_size = 3, 120, 12

    def __init__(self):
        super().__init__()
        if os.environ.get("AS_ANOTHER_MACHINE"):
            shared_memory.network = lambda: None
        if os.environ.get("DIE_WHILE_SAVING"):
            os.fsync = self.fsync

    def fsync(self, descriptor):
        if Path("die").exists():
            os.ftruncate(descriptor, 1000)
            os.kill(os.getpid(), signal.SIGKILL)

    def make_dataset(self):
        return TensorDataset(*super().make_dataset().tensors, torch.arange(self.samples))

    def backward(self, batch):
        if self.run and self.run.version >= gate():
            Path(f"held-{os.getpid()}-{gate()}").touch()
            until(lambda: self.run.version < gate(), "the gate to move")
        x, y, index = batch
        return super().backward((x, y)) | {"index": index.double().mean(), "square": index.double().square().mean()}

    def after_epoch(self, epoch):
        # The means of the indices and of their squares are right only if each sample counted once.
        if self.run:
            every = torch.arange(self.samples).double()
            expected = {"index": every.mean().item(), "square": every.square().mean().item()}
            assert self.run.metrics == pytest.approx(expected, abs=1e-9)


def gate():
    return max(int(path.name[5:]) for path in [Path("gate-0"), *Path().glob("gate-*")])


class Scene:
    def __init__(self, lab, case=Gated, options=(), hosts=None, first_gate=3):
        self.lab, self.case, self.hosts, self.gate = lab, case, hosts, None
        self.options = ["--run-dir", "run", "--checkpoint-every", 0, *options]
        self.open_gate(first_gate)
        self.address = None

    def start_server(self, *options, env=None):
        host = self.hosts and self.hosts[0]
        self.server = self.lab.server(
            *self.case.argv(), options=[*self.options, *options], bind=self.address, host=host, env=env
        )
        self.address = self.server.address
        return self.server

    def worker(self, host=None, via=None, name="pc", **env):
        env = {"AS_ANOTHER_MACHINE": 1} | env if via else env
        where = self.hosts[host] if host else None
        return self.lab.worker(via or self.address, *self.case.argv(), options=["--name", name], host=where, env=env)

    def open_gate(self, version=10**6):
        self.gate = version
        (self.lab.folder / f"gate-{version}").touch()

    def held(self, worker):
        """Wait until this worker has a lease and is stopped at the gate."""
        self._await(f"held-{worker.pid}-{self.gate}")

    def one_held(self):
        self._await(f"held-*-{self.gate}")

    def _await(self, pattern):
        def found():
            assert self.server.running, self.story()
            return any(self.lab.folder.glob(pattern))

        until(found, lambda: f"{pattern}:\n{self.story()}")

    def advance_to(self, version):
        self.open_gate(version)
        self.one_held()

    def story(self):
        return "\n---\n".join(process.output for process in self.lab.processes)

    def finish(self, *workers):
        self.open_gate()
        self.server.finish()
        for worker in workers:
            worker.finish()


class SmallGated(Gated):
    make_model = cases.Case.make_model


def saved_version(lab):
    try:
        return torch.load(lab.folder / "run" / "checkpoint.pt")["version"]
    except FileNotFoundError:
        return -1
