"""The four modes, in real runs."""

import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import paramserver
from paramserver.server.updates import PLAIN_EXCHANGES
from paramserver.settings import MODES
from tests import cases
from tests.cases import AdamW, Case, Momentum, assert_matches_reference
from tests.scripts import Probe, join_case, note, notes, play, train


def every_source():
    """Fits a line from scratch with each kind of loop."""
    torch.manual_seed(0)
    model = nn.Linear(4, 1, bias=False).double()
    x = torch.randn(320, 4, dtype=torch.float64)
    y, errors = x.sum(1, keepdim=True), {}
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), lr=0.05), local_steps=4)
    pairs = list(zip(x.split(8), y.split(8), strict=True))
    loops = {
        "loader": lambda: run.batches(DataLoader(TensorDataset(x, y), 16, shuffle=True)),
        "sequence": lambda: run.batches(pairs),
        "own_data": lambda: run.batches(iter(pairs[run.worker_id :: 2]), own_data=True),
        "steps": lambda: (pairs[step] for step in run.steps(20)),
    }
    for name, loop in loops.items():
        model.weight.data.zero_()
        for _ in run.epochs(3):
            for inputs, targets in loop():
                (loss := F.mse_loss(model(inputs), targets)).backward()
                run.step(loss)
        errors[name] = (F.mse_loss(model(x), y).item(), run.loss)
    return errors


@pytest.mark.parametrize("mode", MODES)
def test_one_script_learns_from_every_source_by_the_flag_alone(lab, mode):
    errors = play(lab, every_source, options=["--mode", mode])
    assert len(errors) == 4
    assert all(error < 0.01 and reported < 0.1 for error, reported in errors.values()), errors


def counting_samples():
    model = Probe()
    run = paramserver.join(model, model.sgd(), local_steps=3)
    for samples in run.batches(DataLoader(range(101), 10, shuffle=True), max_share=4):
        run.step(samples.double().mean() + model.backward(1), square=samples.double().square().mean())
    return run.loss, run.metrics["square"], sum(worker["samples"] for worker in run._status()["workers"])


@pytest.mark.parametrize("mode", ["async", "local", "hogwild"])
def test_the_reported_loss_counts_each_sample_once(lab, mode):
    assert play(lab, counting_samples, options=["--mode", mode]) == pytest.approx((50, 3350, 101))


# async


def staleness(wanted):
    """A gradient names the version that it was computed on, so the server can measure what it really applies."""
    model, applied = Probe(5000), []
    optimizer = model.sgd()
    optimizer.register_step_pre_hook(lambda *_: applied.append(run.version - model.weight.grad.nonzero().min().item()))
    run = paramserver.join(model, optimizer)
    for _ in run.epochs(100):
        for _ in run.steps(12):
            # Stands for computing.
            time.sleep(0.05 if run.worker_id == 0 else 0)
            run.step(model.count(run.version))
        if run.is_server:
            workers = run._status()["workers"]
            if min(worker["pushes"] for worker in workers) >= 3 and max(applied) >= wanted:
                break
    return applied, workers


@pytest.mark.parametrize("bound", [None, 0, 2])
def test_staleness_is_reported_truly_and_a_bound_holds_without_starving_a_slow_worker(lab, bound):
    options = ["--mode", "async", *(["--max-staleness", bound] if bound is not None else [])]
    wanted = 3 if bound is None else bound
    applied, workers = play(lab, staleness, wanted, workers=3, options=options)
    assert max(applied) >= wanted if bound is None else max(applied) == bound
    assert max(worker["staleness_max"] for worker in workers) == max(applied)
    assert min(worker["pushes"] for worker in workers) >= 3


def schedule_units():
    model = Probe()
    optimizer = model.sgd()
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.99)
    run = paramserver.join(model, optimizer, step_scheduler=scheduler)
    places = []
    for loop in (run.batches(DataLoader(range(80), 8)), run.steps(7), run.batches(range(6))):
        for _ in loop:
            run.step(model.backward(1))
        places.append(scheduler.last_epoch)
    return places


@pytest.mark.parametrize("mode", ["async", "hogwild"])
def test_without_rounds_a_schedule_counts_global_batches_or_else_turns(lab, mode):
    assert play(lab, schedule_units, options=["--mode", mode]) == [10, 17, 23]


# local


class Outer:
    """The server's side of `local`: plain means at first, and then Nesterov steps."""

    def __init__(self, case):
        self.weights = [parameter.data.clone() for parameter in case.model.parameters()]
        self.momenta = [torch.zeros_like(weight) for weight in self.weights]
        self.exchanges = 0

    def step(self, moves):
        self.exchanges += 1
        for weight, move, momentum in zip(self.weights, moves, self.momenta, strict=True):
            if self.exchanges > PLAIN_EXCHANGES:
                momentum.mul_(0.5).add_(move)
            weight.add_(move + 0.5 * momentum)


def inner_steps(case, weights, batches):
    """How far a worker moves from these weights."""
    for parameter, weight in zip(case.model.parameters(), weights, strict=True):
        parameter.data.copy_(weight)
    for batch in batches:
        case.model.zero_grad()
        case.backward(batch)
        nn.utils.clip_grad_norm_(case.model.parameters(), case.clip_norm)
        case.optimizers[0].step()
        if case.scheduler:
            case.scheduler.step()
    return [parameter.data - weight for parameter, weight in zip(case.model.parameters(), weights, strict=True)]


@pytest.mark.parametrize("case_type", [Momentum, AdamW])
def test_local_with_one_worker_matches_a_simulation_with_its_schedule(lab, case_type):
    train(lab, case_type, workers=1, options=["--mode", "local", "--local-steps", 3])
    case = case_type()
    outer = Outer(case)
    for _ in range(case.epochs):
        batches = list(case.loader)
        for part in (batches[:3], batches[3:]):
            outer.step(inner_steps(case, outer.weights, part))
    torch.testing.assert_close(list(cases.result(lab)["weights"].values()), outer.weights, rtol=0, atol=1e-9)


class Sharded(AdamW):
    def make_scheduler(self):
        return None

    def shard(self, worker):
        return [self.loader.dataset[rows] for rows in torch.arange(self.samples).split(12)[worker::2]]


def local_on_own_data():
    case = Sharded()
    # So many that each worker gets through its data in one round, however slow it is.
    run = join_case(case, local_steps=2000)
    for _ in run.epochs(PLAIN_EXCHANGES + 2):
        for batch in run.batches(case.shard(run.worker_id), own_data=True):
            run.step(**case.backward(batch))
    return list(case.model.state_dict().values())


def test_local_with_two_workers_matches_a_simulation(lab):
    first, second = Sharded(), Sharded()
    outer = Outer(first)
    for _ in range(PLAIN_EXCHANGES + 2):
        moves = [inner_steps(case, outer.weights, case.shard(worker)) for worker, case in enumerate([first, second])]
        outer.step([(27 * one + 24 * other) / 51 for one, other in zip(*moves, strict=True)])
    weights = play(lab, local_on_own_data, options=["--mode", "local"])
    torch.testing.assert_close(weights, outer.weights, rtol=0, atol=1e-9)


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=15)


def scheduled_own_data():
    model = Probe()
    optimizer = model.sgd(momentum=0.9)
    run = paramserver.join(model, optimizer, step_scheduler=(scheduler := one_cycle(optimizer)))
    for _ in run.epochs(3):
        for _ in run.batches(range(5), own_data=True):
            note("rates", [optimizer.param_groups[0][name] for name in ("lr", "momentum")])
            run.step(model.backward(1))
    return scheduler.last_epoch, run.version


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(("mode", "version"), [("local", 3), ("hogwild", 15)])
def test_a_schedule_counts_only_the_steps_that_a_workers_own_data_allowed(lab, mode, version):
    assert play(lab, scheduled_own_data, workers=1, options=["--mode", mode]) == (15, version)
    scheduler, expected = one_cycle(Probe().sgd(momentum=0.9)), []
    for _ in range(15):
        expected.append([scheduler.optimizer.param_groups[0][name] for name in ("lr", "momentum")])
        scheduler.step()
    assert notes(lab, "rates") == expected


def rates_on_workers():
    model = Probe()
    optimizer = model.sgd(lr=torch.tensor(1.0, dtype=torch.float64))
    run = paramserver.join(model, optimizer, step_scheduler=lr_scheduler.ExponentialLR(optimizer, 0.5), local_steps=3)
    for epoch in run.epochs(2):
        for _ in run.batches(DataLoader(range(40), 4)):
            note("rates", [epoch, optimizer.param_groups[0]["lr"].item()])
            run.step(model.backward(1))
        if run.is_server:
            optimizer.param_groups[0]["lr"].fill_(3)
    return True


@pytest.mark.parametrize("mode", ["local", "hogwild"])
def test_both_kinds_of_schedule_reach_workers_that_step(lab, mode):
    play(lab, rates_on_workers, options=["--mode", mode])
    for epoch, first in enumerate([1, 3]):
        rates = {rate for at, rate in notes(lab, "rates") if at == epoch}
        assert rates <= {first * 0.5**batch for batch in range(10)}
        assert max(rates) == first and min(rates) <= first * 0.5**7


# hogwild


@pytest.mark.parametrize("case", [Momentum, AdamW])
def test_hogwild_with_one_worker_is_plain_pytorch(lab, case):
    train(lab, case, workers=1, options=["--mode", "hogwild"])
    assert_matches_reference(lab, case)
    assert cases.result(lab)["version"] == 15


class Decaying(torch.optim.Optimizer):
    """Keeps its state in its groups, as Prodigy and the schedule-free optimizers do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5, "steps": 0})

    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                parameter.data.sub_(parameter.grad, alpha=group["lr"] / group["steps"])


class OwnOptimizer(Case):
    def make_optimizers(self):
        return [Decaying(self.model.parameters())]


def test_a_workers_optimizer_keeps_the_state_that_it_stores_beside_its_settings(lab):
    server, _ = train(lab, OwnOptimizer, workers=1, options=["--mode", "hogwild"])
    assert_matches_reference(lab, OwnOptimizer)
    assert "optimizer's settings" not in server.output


class Longer(Case):
    epochs, samples, clip_norm = 6, 240, None

    def make_optimizers(self):
        return [torch.optim.Adam(self.model.parameters(), lr=0.02)]


def test_hogwild_with_two_workers_learns_as_one_process_does(lab):
    train(lab, Longer, options=["--mode", "hogwild"])
    losses, plain = cases.result(lab)["losses"], cases.reference(Longer)["losses"]
    assert losses[-1] < 1.5 * plain[-1] < plain[0] / 2


class Stateless(Case):
    def make_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), lr=0.1)]


class StatelessStart(Stateless):
    epochs = 1


def test_hogwild_resumes(lab):
    for case in (StatelessStart, Stateless):
        train(lab, case, workers=1, options=["--mode", "hogwild", "--run-dir", "run"])
    assert "epoch 0 version" not in lab.processes[2].output
    assert_matches_reference(lab, Stateless)


def test_hogwild_refuses_a_remote_worker_and_goes_on(lab, lan):
    here, there = lan(2).hosts
    server = lab.server(*Momentum.argv(), options=["--mode", "hogwild"], host=here)
    server.wait_for("on this machine only")
    assert "--mode async" in lab.worker(server, *Momentum.argv(), host=there).fail()
    lab.worker(server, *Momentum.argv(), host=here).finish()
    server.finish()
    assert_matches_reference(lab, Momentum)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compress": "zip"}, "not a codec. Choose one of: none, auto, bf16"),
        ({"compress": "lowrank:0"}, "needs a rank from 1"),
        ({"compress": "int8", "mode": "hogwild"}, "hogwild sends no weights"),
        ({"mode": "sink"}, "one of sync, async"),
        ({"mode": "sync", "max_staleness": 1}, "is for --mode async"),
    ],
)
def test_unknown_and_unusable_choices_are_refused(settings, message):
    with pytest.raises(paramserver.Error, match=message):
        join_case(Case(), **settings)
