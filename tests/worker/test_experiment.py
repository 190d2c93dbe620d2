"""What counts as another experiment, and what is only another machine."""

import os
import random
import sys
import types
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, TensorDataset

import paramserver
from paramserver.loops.experiment import SampleCheck
from paramserver.protocol import messages, wire
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.worker.loops import seeding
from paramserver.worker.loops.experiment import samples, summaries
from paramserver.worker.loops.experiment.model_constants import ModelConstants
from paramserver.worker.loops.experiment.script_files import ScriptFiles

KEYS = list(range(8))
IMAGES = torch.rand(8, 3, 40, 40, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(8) + 50_000


class Made(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.make(index)


def difference(on_server, on_worker, **options):
    ours, theirs = (DataLoader(Made(make), 4, **options) for make in (on_server, on_worker))
    ready = messages.Ready((0, 0, 0), None, 0, samples=samples.load(theirs, samples.requests_for(KEYS)))
    assert all(ready.samples)
    return SampleCheck(ours, KEYS, set()).difference(wire.decode(wire.encode(ready)).samples)


def plain(at):
    return IMAGES[at], LABELS[at]


def augmented(at):
    return IMAGES[at].roll(random.randrange(9), 1) * np.random.rand() + torch.rand(()), LABELS[at]


def seldom_flipped(seed):
    own = np.random.default_rng(seed)
    return lambda at: (IMAGES[at].flip(2) if own.random() < 0.1 else IMAGES[at], LABELS[at])


def decoded(at):
    return IMAGES[at] + torch.randint(-1, 2, (3, 40, 40)) / 255, LABELS[at]


@pytest.mark.parametrize(
    ("on_server", "on_worker"),
    [
        (plain, decoded),
        (augmented, augmented),
        (lambda at: IMAGES[at, 0, 0], lambda at: IMAGES[at, 0, 0].double() * (1 + 1e-6)),
        (lambda at: IMAGES[at, 0, 0].bfloat16(), lambda at: (IMAGES[at, 0, 0] * 1.001).bfloat16()),
        (lambda at: (f"/data/{at}.jpg", np.int64(at)), lambda at: (f"D:\\images\\{at}.jpg", np.int32(at))),
        (lambda at: torch.tensor([np.nan, -np.inf, at]),) * 2,
        (lambda at: 1 / 0, plain),
    ],
    ids=["decoding", "augmentation", "rounding", "half precision", "folders", "not finite", "no data on the server"],
)
def test_another_machine_is_no_difference(on_server, on_worker):
    assert difference(on_server, on_worker) is None


def test_an_augmentation_with_a_generator_of_its_own_is_no_difference():
    assert not any(difference(seldom_flipped(seed), seldom_flipped(seed + 100)) for seed in range(4))


@dataclass
class Record:
    tokens: list


@pytest.mark.parametrize(
    ("on_server", "on_worker", "said"),
    [
        (plain, lambda at: (IMAGES[at], LABELS[at] + (at == 5)), "sample 5 differs: its part [1] is 50006 on the work"),
        (plain, lambda at: (IMAGES[at].flip(0), LABELS[at]), "sample 0 differs: its part [0] has other values"),
        (plain, lambda at: (IMAGES[at, :, ::2], LABELS[at]), "of shape (1, 3, 20, 40) on the worker"),
        (augmented, lambda at: (augmented(at)[0], LABELS[7 - at]), "its part [1] is 50007"),
        (seldom_flipped(0), lambda at: (IMAGES[at], LABELS[7 - at]), "its part [1] is 50007"),
        (lambda at: {"text": "ab"[at % 2]}, lambda at: {"text": "ba"[at % 2]}, "its part ['text'][0] is 'b'"),
        (lambda at: Record([at] * 50), lambda at: Record([at] * 49 + [9]), ".tokens has other values"),
    ],
)
def test_other_data_is_certain_and_named(on_server, on_worker, said):
    text, certain = difference(on_server, on_worker)
    assert said in text and certain


def test_other_images_under_a_random_augmentation_are_a_doubt():
    text, certain = difference(augmented, lambda at: (augmented(7 - at)[0], LABELS[at]))
    assert "same random augmentation" in text and not certain


def test_loading_leaves_no_trace_and_uses_a_process_if_the_loader_would():
    before = str(seeding.capture()), torch.get_rng_state()
    for processes in (0, 1):
        loader = DataLoader(Made(lambda at: (os.getpid(), augmented(at))), 4, num_workers=processes)
        (found,) = samples.load(loader, [(0, 0)])
        assert (found["[0]"].shown == str(os.getpid())) == (not processes)
    assert str(seeding.capture()) == before[0] and torch.equal(torch.get_rng_state(), before[1])


def test_every_dtype_and_layout_has_a_summary():
    values = torch.arange(6000).view(60, 100) % 7
    for dtype in (torch.bool, torch.uint8, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64):
        one, other = (each.to(dtype) for each in (values, values.roll(1)))
        assert summaries.same(summaries.of_part(one.t()), summaries.of_part(one.t().contiguous()))
        assert not summaries.same(summaries.of_part(one), summaries.of_part(other))
    assert summaries.of_parts([torch.zeros(0, 3), torch.eye(2).to_sparse(), None, np.array(["a"])]).keys() == {"[0]"}


def test_only_arrays_make_a_first_item():
    assert samples.digest([0, "a", torch.zeros(3)]) is None
    assert samples.digest(TensorDataset(IMAGES)[:2]) == samples.digest([IMAGES[:2]]) != samples.digest([IMAGES[2:4]])


# Tensors that do not travel


def machine(seed, build):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    build(model)
    return model, ModelConstants(ModelTensors(model))


def compared(build, on_server=lambda model: None, in_turn=lambda model: None):
    (served, server), (model, worker) = machine(0, build), machine(1, build)
    on_server(served)
    worker.enter_loop(server.describe())
    in_turn(model)
    return worker.check()


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda model: model[1].register_buffer("mix", torch.randn(9), persistent=False), "1.mix"),
        (lambda model: setattr(model, "order", torch.randperm(9)), "order"),
        (lambda model: setattr(model, "masks", [torch.ones(2), torch.rand(9) > 0.5]), r"masks\[1\]"),
    ],
)
def test_a_model_that_was_built_with_other_constants_is_refused(build, name):
    with pytest.raises(paramserver.Error, match=f"The model's {name} has other values.*fixed seed"):
        compared(build)


def test_caches_and_derived_weights_are_no_difference_and_a_later_change_is_a_doubt():
    def build(model):
        prune.identity(model[0].requires_grad_(False), "weight")
        model.alias, model.table, model.last = model[1].weight.data, torch.ones(3), torch.randn(3)

    def in_turn(model):
        model.last.data.add_(1)

    assert compared(build, lambda model: setattr(model, "table", torch.ones(9)), in_turn) is None
    assert "table has other values" in compared(build, lambda model: model.table.mul_(2), in_turn)


# The script


def test_scripts_differ_by_their_code_their_modules_and_their_arguments(tmp_path, monkeypatch):
    def files(script="a = 1\nb = 2\n", module="rate = 1\n", arguments=""):
        (tmp_path / "train.py").write_bytes(script.encode())
        (tmp_path / "own_layers.py").write_text(module)
        return ScriptFiles([str(tmp_path / "train.py"), *arguments.split()])

    monkeypatch.setitem(sys.modules, "own_layers", layers := types.ModuleType("own_layers"))
    layers.__file__ = str(tmp_path / "own_layers.py")
    given = "--lr 0.1 --dropout 0.9 --api-key one"
    server = files(arguments=given)

    def against(**changes):
        return server.difference(files(**{"arguments": given} | changes).script)

    assert against(script="\ufeff# A note.\r\na = 1  \r\n\r\nb = 2") is None
    assert against(arguments="--local-rank=1 --api-key two --dropout=0.9 --lr 0.1") is None
    assert against(script="a = 1\nb = 3\n") == "train.py differs from line 2 of the server's copy: b = 2"
    assert against(module="") == "own_layers.py differs from line 1 of the server's copy: rate = 1"
    assert against(arguments="--lr 0.1 --hf-token=three") == (
        "the arguments that differ are --hf-token ... on the worker and --dropout 0.9 --api-key ... on the server"
    )
