"""One line and no option, on a LAN: the planner decides who computes, and the result is plain PyTorch's."""

import json
import re
import signal

from tests.harness import until
from tests.parallel import paced


class Run:
    def __init__(self, lab, hosts, *arguments, options=()):
        self.lab, self.arguments = lab, arguments
        self.server = lab.parallel_server(paced.SCRIPT, *arguments, options=options, host=hosts[0])
        self.workers = [lab.bare_worker(self.server, host=host) for host in hosts[1:]]

    def wait(self, count, more, what):
        goal = count() + more

        def reached():
            assert self.server.running, self.story()
            return count() >= goal

        until(reached, lambda: f"{what}:\n{self.story()}")

    def story(self):
        return re.sub(r"((step|share of) \d+\n)+", r"\1", self.server.output)

    def use(self, worker, shares=3):
        """Until it has had more real shares. Those are larger than a trial's, and than a first answer's."""

        def count():
            return sum(int(size) > 6 for size in re.findall(r"share of (\d+)\n", worker.output))

        self.wait(count, shares, "the worker to be used")

    def advance(self):
        self.wait(lambda: self.server.output.count("step "), 3, "three steps")

    def finish(self):
        (self.lab.folder / "stop").touch()
        assert "set aside" not in self.server.finish(), self.story()
        paced.assert_exact(self.lab, *self.arguments)


def test_workers_are_used_again_after_a_freeze_a_pulled_cable_a_dip_and_a_kill(lab, lan):
    hosts = lan(3, "1gbit").hosts
    run = Run(lab, hosts)
    first, second = run.workers
    for worker, strike, mend in [
        (first, lambda: first.signal(signal.SIGSTOP), lambda: first.signal(signal.SIGCONT)),
        (second, lambda: hosts[2].cable("out"), lambda: hosts[2].cable("in")),
        (first, lambda: hosts[1].rate("2mbit"), lambda: hosts[1].rate("1gbit")),
    ]:
        run.use(worker)
        strike()
        run.advance()
        mend()
        run.use(worker)
    second.kill()
    run.advance()
    run.use(lab.bare_worker(run.server, host=hosts[2]))
    run.finish()


def test_accumulating_and_evaluating_keep_the_worker_in_use_and_the_trace_shows_it(lab, lan):
    run = Run(lab, lan(2, "200mbit").hosts, 2, 3, options=["--trace", "--run-dir", "run"])
    run.use(run.workers[0], shares=30)
    run.finish()
    rates = re.findall(r"([\d.]+) Mbit/s link", run.server.output)
    assert all(float(rate) > 20 for rate in rates), run.story()

    events = json.loads((lab.folder / "run" / "trace.json").read_text())
    machines = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    spans = [each for each in events if each["ph"] == "X"]
    ours, theirs = ([each for each in spans if (machines[each["pid"]] == "Server") == side] for side in (True, False))
    assert {"forward", "backward", "optimizer", "wait for workers", "check"} <= {each["name"] for each in ours}
    assert {"forward", "backward", "lease travels", "answer travels"} <= {each["name"] for each in theirs}
    assert all(each["dur"] >= 0 for each in spans)
    # The clocks are set against each other, so the two machines are seen to compute at once.
    ours, theirs = ([each for each in side if each["name"] == "forward"] for side in (ours, theirs))
    beside = [a for a in theirs if any(a["ts"] < b["ts"] + b["dur"] and b["ts"] < a["ts"] + a["dur"] for b in ours)]
    assert len(beside) >= 25
