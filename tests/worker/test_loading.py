"""A loader's processes, options and samplers on a worker."""

import os
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

import paramserver
from tests.cases import Case, assert_matches_reference
from tests.scripts import ALONE, Probe, everywhere, note, notes, play, train

# Loaders


class Records(Dataset):
    prepared = False

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        assert self.prepared
        return {"x": self.x[index], "label": int(self.y[index]), "process": os.getpid()}


def prepare(_):
    get_worker_info().dataset.prepared = True


def collate(records):
    batch = torch.utils.data.default_collate(records)
    return batch["x"], batch["label"], {"process": batch["process"][0].item()}


class InProcesses(Case):
    persistent = False

    def make_loader(self):
        options = {"num_workers": 2, "persistent_workers": self.persistent, "pin_memory": True}
        records = Records(*self.make_dataset().tensors)
        return DataLoader(records, 12, shuffle=True, collate_fn=collate, worker_init_fn=prepare, **options)

    def loss(self, x, y, about):
        if self.run:
            note(f"processes{self.run.worker_id}", about["process"])
        return super().loss(x, y)


class InPersistentProcesses(InProcesses):
    persistent = True


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@everywhere
@pytest.mark.parametrize("case", [InProcesses, InPersistentProcesses])
def test_a_loaders_processes_and_options_keep_working(lab, case, workers):
    train(lab, case, workers)
    assert_matches_reference(lab, case)
    most = max(len(set(notes(lab, f"processes{worker}"))) for worker in range(2))
    assert (most <= 2) == case.persistent


class Noise(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"noise": torch.rand(()), "name": f"sample {index}"}


def noisy_loader():
    return DataLoader(Noise(), 2, num_workers=1, generator=torch.Generator().manual_seed(0))


def augmentations():
    model = Probe()
    run = paramserver.join(model, model.sgd())
    loader = noisy_loader()
    for _ in run.epochs(3):
        for batch in run.batches(loader):
            assert len(batch["name"]) == 2
            note("noise", batch["noise"].tolist())
            run.step(0)
    return True


@everywhere
def test_augmentations_differ_between_epochs_and_workers(lab, workers):
    play(lab, augmentations, workers=workers)
    noise = notes(lab, "noise")
    assert len(set(map(tuple, noise))) == len(noise) >= 6
    if workers == ALONE:
        loader = noisy_loader()
        assert noise == [batch["noise"].tolist() for _ in range(3) for batch in loader]


def samplers():
    model = Probe(6)
    run = paramserver.join(model, model.sgd())
    table, results = torch.arange(6), []
    for loader, limit in [
        (DataLoader(table.view(3, 2), batch_size=None), None),
        (DataLoader(table, batch_sampler=[np.array([0, 1, 2, 3]), torch.tensor([4]), (5, 5)]), None),
        (DataLoader(table, 2, sampler=(step % 6 for step in count())), 4),
        (DataLoader(dict(zip("abcdef", table, strict=True)), 2, sampler=list("fa")), None),
    ]:
        model.weight.data.zero_()
        for samples in run.batches(loader, limit=limit):
            run.step(model.count(samples))
        results.append(model.values())
    return results


@everywhere
def test_unbatched_loaders_and_samplers_of_any_kind(lab, workers):
    unbatched = [0.25] * 4 + [0.5] * 2 if workers else [0.5] * 6
    batched = [[0.25] * 4 + [1, 1], [1, 1, 0.5, 0.5, 0.5, 0.5], [0.5, 0, 0, 0, 0, 0.5]]
    assert play(lab, samplers, workers=workers) == [unbatched, *batched]
