"""A script whose steps are broken off at seeded points, and which goes on afterwards as a notebook does."""

import copy
import random
import signal
import sys

import torch

import paramserver

ENGINE = tuple(f"paramserver.parallel.{name}" for name in ("sharing", "remote", "workforce", "stopwatch"))
ENGINE += ("paramserver.core", "paramserver.server", "paramserver.protocol.transport", "threading", "queue")


class Alarm(BaseException):
    """As a script's own signal handler may raise."""


def alarm():
    raise Alarm


WAYS = {"ctrl-c": (("paramserver",), lambda: signal.raise_signal(signal.SIGINT)), "alarm": (ENGINE, alarm)}


def gradients(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    return [weight.grad for weight in model.parameters()]


def broken_step(model, x, at, modules, strike):
    """Strikes at one of the points where Python runs signal handlers. Returns how many it passed, or None if struck."""
    points = 0

    def profile(frame, event, function):
        nonlocal points
        # From Python 3.14 a profiler sees a `with` take its lock, though no handler runs before the block is guarded.
        if event == "c_return" and function.__name__ == "__enter__":
            return
        if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith(modules):
            points += 1
            if points == at:
                strike()

    sys.setprofile(profile)
    try:
        gradients(model, x)
    except (KeyboardInterrupt, Alarm) as error:
        # A notebook keeps it, and with it every generator that was broken off.
        sys.last_value = error
        return None
    finally:
        sys.setprofile(None)
    return points


def main(way, models, seed):
    chance, struck = random.Random(seed), 0
    torch.manual_seed(seed)
    x, lengths = torch.randn(8, 4).double(), {}
    for number in range(1 + models):
        plain = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2)).double()
        model = paramserver.parallel(copy.deepcopy(plain), strict=True)
        # As in a notebook. The launcher's handler would repeat a signal that a finalizer swallowed, at any later point.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        report, weights = model._compiled_call_impl.report, list(model.parameters())
        for step in range(6):
            # The first model is never struck, and tells how many points each step has.
            at = chance.randint(1, lengths[step]) if number else 0
            points = broken_step(model, x, at, *WAYS[way])
            lengths[step], struck = points or lengths[step], struck + (points is None)
            assert list(map(id, model.parameters())) == list(map(id, weights)), "the model has other parameters"
            assert not torch._C._len_torch_function_stack() and not torch._C._len_torch_dispatch_stack()
            before = report.by_workers
            torch.testing.assert_close(gradients(model, x), gradients(plain, x), rtol=0, atol=1e-9)
            assert report.by_workers == before + 4, f"the worker had no share after point {at} of step {step}"
            with torch.no_grad():
                for weight, other in zip(weights, plain.parameters(), strict=True):
                    weight -= other.grad
                    other -= other.grad
    sys.last_value = None
    print("struck", struck)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
