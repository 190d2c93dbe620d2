"""The order of indices is plain PyTorch's, whatever the loader, and it is kept compactly."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, default_collate, get_worker_info

import paramserver
from paramserver.checkpoint import order
from paramserver.worker.loops.sources import Loop
from tests.checkpoint.runs import Stop


def batches_of(drawn):
    edges = [0, *drawn.work.batch_ends] if drawn.work.batch_ends else range(drawn.work.size + 1)
    return [drawn.at(range(*pair)) for pair in itertools.pairwise(edges)]


@pytest.mark.parametrize("many", [1, order.MANY], ids=["as for many samples", "as for few"])
def test_the_order_and_the_generators_are_those_of_plain_pytorch(monkeypatch, many):
    monkeypatch.setattr(order, "MANY", many)
    shapes = [(5, False, None), (5, True, None), (5, False, 2), (5, False, 5), (23, False, 1), (None, False, None)]
    for (size, drop_last, limit), kind, own in itertools.product(shapes, ["shuffle", "subset", "straight"], [0, 1]):

        def make(size=size, drop_last=drop_last, kind=kind, own=own):
            torch.manual_seed(0)
            generator = torch.Generator().manual_seed(1) if own else None
            sampler = SubsetRandomSampler(np.arange(3, 20), generator) if kind == "subset" else None
            options = {"sampler": sampler, "drop_last": drop_last, "generator": generator, "collate_fn": np.ravel}
            return DataLoader(range(23), size, kind == "shuffle", **options)

        loader = make()
        expected = [[batch.tolist() for batch in itertools.islice(loader, limit)] for _ in range(2)]
        loop = Loop.of_batches(make(), limit, None, False)
        drawn = [order.draw(loop, starts_processes=True) for _ in range(2)]
        assert list(map(batches_of, drawn)) == expected
        assert all(each.keys is None or each.keys.itemsize == 4 or kind == "subset" for each in drawn)


@pytest.mark.parametrize("batches", [[[1, 2], [2**40], [3]], [[1], ["a", [2, "b"]]], [[2**64 - 1], [-1, 0]]])
def test_any_indices_come_back_from_a_checkpoint(batches):
    drawn = order.draw(Loop.of_batches(DataLoader([], batch_sampler=batches), None, None, False), starts_processes=True)
    assert batches_of(order.reopen(drawn.saved, drawn.work.kind, drawn.work.size, None)) == batches


def test_an_index_that_cannot_travel_is_refused():
    with pytest.raises(paramserver.Error, match="integers of up to 64 bits"):
        order.draw(Loop.of_batches(DataLoader([], batch_sampler=[[2**64]]), None, None, False), starts_processes=True)


def count_uses(folder, stop_at=None):
    torch.manual_seed(0)
    model = nn.Embedding(30_000, 1, _weight=torch.zeros(30_000, 1))
    with paramserver.join(model, torch.optim.SGD(model.parameters(), 1), run_dir=folder, checkpoint_every=0) as run:
        for _ in run.epochs(2):
            for batch in run.batches(DataLoader(range(30_000), 10_000, shuffle=True)):
                if run.version == stop_at:
                    raise Stop
                (loss := -model(batch).sum()).backward()
                run.step(loss)
    return model.weight.unique().tolist()


def test_a_large_order_is_written_once_and_removed_when_no_checkpoint_needs_it(tmp_path):
    stamps = []
    for stop_at in (1, 2):
        with pytest.raises(Stop):
            count_uses(tmp_path, stop_at)
        (file,) = tmp_path.glob("order-*")
        stamps.append((file, file.stat().st_mtime_ns))
    assert stamps[0] == stamps[1] and file.stat().st_size < 4.2 * 30_000
    assert torch.load(tmp_path / "checkpoint.pt")["loop"]["order"] == {"file": file.name}
    kept = file.read_bytes()
    file.write_bytes(kept[:-100])
    with pytest.raises(paramserver.Error, match=f"needs {file.name}, which is truncated"):
        count_uses(tmp_path)
    file.write_bytes(kept)
    assert count_uses(tmp_path) == [2]
    assert not file.exists()


class Normalising(DataLoader):
    def __iter__(self):
        for x in super().__iter__():
            yield x / 2


class Looking(DataLoader):
    def __iter__(self):
        return (x / 2 if isinstance(x, torch.Tensor) else x for x in super().__iter__())


class Reshuffling(DataLoader):
    def __iter__(self):
        with contextlib.suppress(AttributeError):
            self.dataset.reverse()
        return super().__iter__()


def batches_in_a_run(loader):
    model, seen = nn.Linear(1, 1), []
    with paramserver.join(model, torch.optim.SGD(model.parameters(), 0.1)) as run:
        for batch in run.batches(loader):
            seen.append(batch.tolist())
            run.skip()
    return seen


@pytest.mark.parametrize(
    ("kind", "cause"), [(Normalising, "works on each"), (Looking, "works on each"), (Reshuffling, "uses .* reverse")]
)
def test_a_loader_whose_iter_changes_the_data_is_refused_and_left_as_it_was(kind, cause):
    loader = kind([2, 4, 6], 2)
    with pytest.raises(paramserver.Error, match=rf"{kind.__name__}\.__iter__ {cause}.*collate_fn"):
        batches_in_a_run(loader)
    assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in kind([2, 4, 6], 2)]


def test_the_remedy_gives_its_batches():
    loader = DataLoader([2, 4, 6], 2, collate_fn=lambda samples: default_collate(samples) / 2)
    assert batches_in_a_run(loader) == [batch.tolist() for batch in Normalising([2, 4, 6], 2)]


class Scaled(Dataset):
    gain = 1

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (index + 1) * self.gain * (get_worker_info().dataset is self)


def set_gain(_):
    if isinstance(dataset := get_worker_info().dataset, Scaled):
        dataset.gain = 10


def test_a_loaders_processes_find_the_scripts_own_dataset():
    assert batches_in_a_run(DataLoader(Scaled(), 2, num_workers=1, worker_init_fn=set_gain)) == [[10, 20]]
