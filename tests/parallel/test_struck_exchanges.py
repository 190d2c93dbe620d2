"""A ResNet-18 on a LAN, with no option, whose workers are struck between two exchanges of a phase."""

import itertools
import re
import signal

import pytest

from tests.harness import until
from tests.parallel import trapped


class Run:
    def __init__(self, lab, hosts):
        self.lab, self.hosts, self.folders = lab, hosts, {}
        self.server = lab.parallel_server(trapped.SCRIPT, host=hosts[0])

    def worker(self, host):
        folder = self.lab.folder / f"worker-{len(self.lab.processes)}"
        worker = self.lab.bare_worker(self.server, host=host)
        self.folders[worker] = folder
        return worker

    def wait(self, condition, what):
        def reached():
            assert self.server.running, self.story()
            return condition()

        until(reached, lambda: f"{what}:\n{self.story()}")

    def story(self):
        return re.sub(r"(?m)^(forward|backward) of \d+\n", "", self.server.output)

    def count(self, what):
        """So far: samples "by workers", or the calls that broke off in "forward" or "backward"."""
        return int([0, *re.findall(rf"(?m)^step .* (\d+) {what}", self.server.output)][-1])

    def use(self, *workers):
        """Until each has had another real share. Only a forward that has counted gets a backward."""

        def shares(worker):
            return sum(int(size) >= trapped.REAL_SHARE for size in re.findall(r"backward of (\d+)\n", worker.output))

        goals = {worker: shares(worker) + 1 for worker in workers}
        self.wait(lambda: all(shares(worker) >= goal for worker, goal in goals.items()), "the workers to be used")

    def strike(self, worker, phase, strike, pull=None):
        """Returns once the server has finished that step without the worker."""
        folder, before = self.folders[worker], self.count(phase)
        (folder / "trap").write_text(strike)
        (folder / "trap").rename(folder / phase)
        self.wait(lambda: f"trapped in {phase} for {strike}\n" in worker.output, f"the trap in {phase}")
        if pull:
            pull.cable("out")
            (folder / f"{phase} may go on").touch()
        self.wait(lambda: self.count(phase) > before, f"the server to go on after {strike} in {phase}")


FAULTS = list(itertools.product(["forward", "backward"], ["SIGSTOP", "the cable", "SIGKILL"]))


@pytest.mark.parametrize("faults", [FAULTS[1::4], pytest.param(FAULTS, marks=pytest.mark.slow)], ids=["two", "all"])
def test_a_resnet_is_exact_through_a_freeze_a_pulled_cable_and_a_kill_in_each_phase(lab, lan, faults):
    """The planner is slow to trust a worker again, so only a slow test has all the faults."""
    hosts = lan(3, "1gbit").hosts
    run = Run(lab, hosts)
    first, second = map(run.worker, hosts[1:])
    run.use(first, second)
    for phase, fault in faults:
        if fault == "the cable":
            run.strike(second, phase, fault, pull=hosts[2])
            hosts[2].cable("in")
        elif fault == "SIGSTOP":
            run.strike(first, phase, fault)
            first.signal(signal.SIGCONT)
        else:
            run.strike(first, phase, fault)
            assert first.wait() == -signal.SIGKILL
            first = run.worker(hosts[1])
        run.use(first, second)
    (lab.folder / "stop").touch()
    assert not re.search("set aside|is computed on the server alone", run.server.finish()), run.story()
    assert "20 times in forward" in run.server.output
    trapped.assert_exact(lab)
