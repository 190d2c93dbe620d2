"""Workers sum and forward along a chain, and no fault in it changes the result."""

import re
import signal
from itertools import product

import pytest

from tests.harness import TOKEN, until
from tests.server import chained


class Run:
    def __init__(self, lab, network, front, workers=3):
        self.lab, self.hosts, self.front = lab, network.hosts, front
        # Uneven shares would let `parallel` find that so small a model is quicker alone.
        options = ["--min-workers", workers, "--page", "off", *(["--shares", "even"] if front == "parallel" else [])]
        token = ["--token", TOKEN] if front == "join" else []
        self.server = lab.start("paramserver", "server", *token, *options, chained.SCRIPT, front, host=self.hosts[0])
        self.secret = TOKEN if front == "join" else self.server.key
        self.workers = {host: self.start(host) for host in range(1, workers + 1)}

    def start(self, host):
        arguments = "worker", self.front, self.server.address, self.secret, f"pc{host}"
        return self.lab.start("python", chained.SCRIPT, *arguments, host=self.hosts[host])

    def wait(self, condition, what):
        def met():
            assert self.server.running, self.story()
            assert not any("Traceback" in each.output for each in self.lab.processes), self.story()
            return condition()

        return until(met, lambda: f"{what}:\n{self.story()}")

    def story(self):
        return "\n---\n".join(re.sub(r"(step \d+\n)+", r"\1", each.output)[-4000:] for each in self.lab.processes)

    def chain(self):
        """The hosts in the present chain."""
        latest = re.findall(r"Chain \d+(.*)", self.server.output)[-1:]
        return [int(host) for line in latest for host in re.findall(r'"pc(\d)"', line)]

    def await_chain(self, *hosts):
        self.wait(lambda: sorted(self.chain()) == list(hosts), f"a chain of {hosts}")

    @property
    def step(self):
        return max(map(int, re.findall(r"step (\d+)\n", self.server.output)), default=0)

    def advance(self, steps):
        goal = self.step + steps
        self.wait(lambda: self.step >= goal, f"step {goal}")

    def strike(self, fault, phase, place):
        self.await_chain(*self.workers)
        (self.lab.folder / "fault").write_text(fault)
        (self.lab.folder / "fault").rename(self.lab.folder / f"fault-{phase}-{place}")
        (struck,) = self.wait(lambda: list(self.lab.folder.glob("struck-*")), f"a {fault} in mid-{phase} at {place}")
        host, worker = next(each for each in self.workers.items() if struck.name == f"struck-{each[1].pid}")
        if fault == "cable":
            self.hosts[host].cable("out")
        struck.unlink()
        self.advance(3)
        if fault == "kill":
            self.workers[host] = self.start(host)
        elif fault == "freeze":
            worker.signal(signal.SIGCONT)
        elif fault == "cable":
            self.hosts[host].cable("in")

    def finish(self):
        (self.lab.folder / "stop").touch()
        self.server.finish()
        assert "refused" not in self.server.output and "set aside" not in self.server.output, self.story()
        chained.assert_exact(self.lab)


FAULTS = list(product(["kill", "freeze", "cable"], ["sum", "forward"], range(3)))


@pytest.mark.parametrize(
    ("front", "first"),
    [
        ("join", 0),
        ("parallel", 1),
        *(pytest.param(*rest, marks=pytest.mark.slow) for rest in [("join", 1), ("parallel", 0)]),
    ],
)
def test_any_fault_at_any_place_leaves_the_result_exact(lab, lan, front, first):
    """The fronts share the chain, so each takes every other fault, and the slow tests give each the rest."""
    run = Run(lab, lan(4, "200mbit"), front)
    for fault in [*FAULTS, ("corrupt", "forward", 1), ("corrupt", "sum", 1)][first::2]:
        run.strike(*fault)
    run.finish()


@pytest.mark.parametrize("packing_differs", [False, True])
@pytest.mark.parametrize("front", ["join", "parallel"])
def test_the_server_carries_one_packed_copy_and_those_who_cannot_chain_go_direct(lab, lan, front, packing_differs):
    network = lan(5, "100mbit")
    # Others cannot reach the first. If it is last in a chain that does no harm, so it is started first.
    network.hosts[1].firewall("drop")
    if packing_differs:
        (lab.folder / "packing-differs").touch()
    run = Run(lab, network, front, workers=4)
    run.wait(lambda: {2, 3, 4} <= set(run.chain()), "a chain")
    assert 1 not in run.chain()[:-1]
    run.workers.pop(1).kill()
    run.await_chain(2, 3, 4)
    run.advance(4)
    steps, before = run.step, network.hosts[0].bytes()
    run.advance(20)
    size = sum(weight.nbytes for weight in chained.experiment()[0].parameters())
    for earlier, now in zip(before, network.hosts[0].bytes(), strict=True):
        assert (now - earlier) / (run.step - steps) < 1.3 * size
    network.hosts[2].rate("4mbit")
    run.await_chain(3, 4)
    run.advance(2)
    run.finish()
