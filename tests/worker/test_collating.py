import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from paramserver.protocol import indices
from paramserver.protocol.indices import ShareIndices
from paramserver.worker.loops.collating import Collator, Uncut

BATCH = [3, 1, 4, 6, 2, 5]
"""Each index is its sample's length, so the longest is as long as the batch is large."""


def collator(collate):
    loaded = []
    return Collator(lambda keys: loaded.extend(keys) or [torch.arange(key) + 1.0 for key in keys], collate), loaded


@pytest.mark.parametrize(("start", "stop"), [(0, 3), (1, 2), (3, 6), (4, 6)])
def test_a_share_has_the_rows_of_the_whole_batch_wherever_the_samples_are(start, stop):
    def collate(samples):
        rows = pad_sequence(samples, batch_first=True)
        names = [str(len(each)) for each in samples]
        return {"rows": rows.roll(1, 0), "columns": (pad_sequence(samples), rows.numpy()), "names": names, "kind": 7}

    found, whole = (
        collator(collate)[0](ShareIndices(BATCH, start, stop)),
        collate([torch.arange(n) + 1.0 for n in BATCH]),
    )
    assert torch.equal(found["rows"], whole["rows"][start:stop])
    assert torch.equal(found["columns"][0], whole["columns"][0][:, start:stop])
    assert (found["columns"][1] == whole["columns"][1][start:stop]).all()
    assert (found["names"], found["kind"]) == (whole["names"][start:stop], 7)


def test_a_number_that_could_be_the_batchs_or_the_shares_is_not_guessed():
    collate, _ = collator(lambda samples: (pad_sequence(samples, True), max(map(len, samples))))
    assert isinstance(collate(ShareIndices(BATCH, 0, 2)), Uncut)


def test_samples_that_are_laid_end_to_end_are_collated_by_share():
    found, lengths = collator(lambda samples: (torch.cat(samples), list(map(len, samples))))[0](
        ShareIndices(BATCH, 0, 2)
    )
    assert (found.tolist(), lengths) == ([1, 2, 3, 1], [3, 1])


@pytest.mark.parametrize(("chance", "wholes"), [(lambda: 0, 8 + 2), (random.random, 40)])
def test_the_whole_batch_is_loaded_only_while_it_could_matter(chance, wholes):
    collate, loaded = collator(lambda samples: torch.stack([each.sum() for each in samples]) * (chance() < 2))
    for _ in range(40):
        assert collate(ShareIndices(BATCH, 0, 2)).tolist() == [6, 1]
    assert loaded.count(6) == wholes


def test_a_function_that_changes_its_samples_finds_them_unchanged_each_time():
    table = torch.arange(7.0)
    collate = Collator(
        lambda keys: [{"x": table[key]} for key in keys],
        lambda samples: torch.stack([each.pop("x").mul_(2) for each in samples]).roll(1),
    )
    assert collate(ShareIndices(BATCH, 0, 2)).tolist() == [10, 6]


def test_the_pieces_of_one_batch_load_it_once():
    collate, loaded = collator(pad_sequence)
    assert [collate(ShareIndices(BATCH, start, start + 2)).shape for start in (0, 2, 4)] == [(6, 2)] * 3
    assert loaded == BATCH


def test_a_part_travels_with_its_batch():
    [part] = indices.unpack(indices.pack([ShareIndices(BATCH, 1, 3)], [], [[]])).indices
    assert part == ShareIndices(BATCH, 1, 3) != ShareIndices(BATCH[:4], 1, 3) and list(part) == [1, 4]
