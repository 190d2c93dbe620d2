"""An engine whose workers are Executors in this process, with their own copies of everything, and scripted faults."""

import functools

import torch

from paramserver.parallel import target as targets
from paramserver.parallel.engine import Engine, Plan, Pushes, RemoteCall, Unanswered
from paramserver.protocol.tensors import numerics
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares.executor import Executor
from paramserver.shares.options import Options


def sent(bundle):
    return Bundle(
        bytes(bundle.description),
        [each.detach().clone(memory_format=torch.contiguous_format) for each in bundle.tensors],
    )


class Worker:
    def __init__(self):
        self.tensors, self.executors = {}, {}
        self.builds = self.forwards = self.backwards = self.trials = 0
        self.fault = None
        """One of "forward", "between" and "backward": where it is lost in each call."""
        self.tamper = lambda bundle, trial: bundle
        self.tamper_gradients = lambda bundle, pushed: bundle

    def executor(self, program):
        with torch.inference_mode(False):
            for key, tensor in program.tensors.items():
                if key not in self.tensors:
                    self.tensors[key] = torch.empty_like(tensor.detach())
                assert (self.tensors[key].shape, self.tensors[key].dtype) == (tensor.shape, tensor.dtype)
                self.tensors[key].data.copy_(tensor.detach())
        identity = program.code, set(program.tensors)
        if self.executors.get(program.target, (None,))[0] != identity:
            self.builds += 1
            mine = {key: self.tensors[key] for key in program.tensors}
            self.executors[program.target] = identity, Executor(program.code, mine, torch.device("cpu"))
        return self.executors[program.target][1]


def as_a_worker(function, *args):
    """A worker starts from torch's defaults, whatever modes the script is in."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        return function(*args)


class Call(RemoteCall):
    def __init__(self, engine, program, requests, trial):
        self.engine, self.replies, self.activations = engine, {}, {}
        self.values = {key: tensor.detach().clone() for key, tensor in program.tensors.items()}
        engine.published |= self.values
        for number, request in requests.items():
            worker = engine.workers[number]
            if worker.fault == "forward" and not trial:
                self.replies[number] = Unanswered()
                continue
            try:
                executor = as_a_worker(worker.executor, program)
                reply, self.activations[number] = as_a_worker(lambda: executor.forward(sent(request)))  # noqa: B023
                self.replies[number] = worker.tamper(sent(reply), trial)
            except Exception as error:
                self.replies[number] = Unanswered(repr(error))
            worker.trials += trial
            worker.forwards += not trial

    def outputs(self):
        self.engine.events.append("outputs")
        return self.replies

    def overwritten(self):
        return {key for key, value in self.values.items() if not value.equal(self.engine.published[key])}

    def backward(self, seeds):
        self.engine.events.append("backward")
        self.pushes = Pushes({}, {}, {})
        for number, bundle in seeds.items():
            worker, pushed = self.engine.workers[number], {}

            def emit(key, gradient, pushed=pushed):
                assert key not in pushed
                pushed[key] = gradient.clone()

            if worker.fault == "between":
                self.pushes.replies[number] = Unanswered()
                continue
            reply = sent(as_a_worker(self.activations[number].backward, sent(bundle), emit))
            self.pushes.replies[number] = worker.tamper_gradients(reply, pushed)
            worker.backwards += 1
            if not all(map(numerics.finite, pushed.values())):
                pushed, self.pushes.replies[number] = {}, Unanswered()
            if worker.fault == "backward":
                pushed = dict(list(pushed.items())[: len(pushed) // 2])
                self.pushes.replies[number], self.pushes.counted[number] = Unanswered(), set(pushed)
            for key, gradient in pushed.items():
                self.pushes.sums[key] = self.pushes.sums[key] + gradient if key in self.pushes.sums else gradient

    def gradients(self):
        self.engine.events.append("gradients")
        return self.pushes

    def free(self):
        self.activations.clear()


class LocalEngine(Engine):
    even = False

    def __init__(self, workers=2):
        self.workers = {number: Worker() for number in range(workers)}
        self.approved, self.aside, self.published = set(), {}, {}
        self.records, self.events, self.calls, self.forgotten, self.reports = [], [], [], [], []

    def parallel(self, target=None, **options):
        if target is None:
            return functools.partial(self.parallel, **options)
        return targets.wrap(target, Options.checked(target, **options), self, self.reports.append)

    def untried(self, program):
        return [n for n in self.workers if (n, program.target) not in self.approved | self.aside.keys()]

    def approve(self, worker, program):
        self.approved.add((worker, program.target))

    def set_aside(self, worker, program, reason):
        self.approved.discard((worker, program.target))
        self.aside[worker, program.target] = reason

    def has_workers(self):
        return bool(self.workers)

    def plan(self, program, kind, samples, least):
        """Uneven, and different on each call."""
        able = [n for n in self.workers if (n, program.target) in self.approved][: samples // least - 1]
        sizes, spare = [least] * (len(able) + 1), samples - least * (len(able) + 1)
        for sample in range(spare):
            sizes[(min(sample % 5, len(able)) + len(self.records)) % len(sizes)] += 1
        return Plan(sizes[0], dict(zip(able, sizes[1:], strict=True)), None if able else "every worker was set aside")

    def start(self, program, requests, *, backward, trial=False):
        self.calls.append(Call(self, program, requests, trial))
        return self.calls[-1]

    def record(self, name, samples, *, seconds, training, whole_because):
        self.records.append(whole_because)

    def forget(self, target):
        self.forgotten.append(target)
