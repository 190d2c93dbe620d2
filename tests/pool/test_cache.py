"""Frozen weights cross the link once: for later runs they are on the worker's disk, and workers pass them on."""

import hashlib
import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from paramserver import settings
from paramserver.protocol import progress
from paramserver.protocol.errors import UsageError
from paramserver.worker import cache
from paramserver.worker.cache import TensorCache
from tests.harness import until

FROZEN = 64e6
SCRIPT = """
    import copy, sys, torch, paramserver
    from torch import nn

    def trained(model):
        optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
        for step, batch in enumerate(x):
            if step == 2 and sys.argv[1:]:
                model[0].weight.data += 1
            model(batch).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return model[2].state_dict()

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    model = nn.Sequential(nn.Embedding(4000, 1000), nn.Linear(1000, 4000), nn.Linear(4000, 1))
    model[:2].requires_grad_(False)
    model[2].weight.data /= 100
    x = torch.randint(4000, (3, 6))
    expected = trained(copy.deepcopy(model))
    torch.testing.assert_close(trained(paramserver.parallel(model)), expected, rtol=1e-9, atol=1e-9)
"""


def test_the_server_sends_one_copy_to_two_workers_and_next_time_only_what_is_damaged(lab, lan):
    home, *hosts = lan(3, "1gbit").hosts

    def run(hosts, *argv):
        options, before = ["--shares", "even", "--min-workers", len(hosts)], home.bytes()[0]
        server = lab.parallel_server(lab.script(SCRIPT), *argv, options=options, host=home)
        for host in hosts:
            lab.bare_worker(server, host=host, env={"PARAMSERVER_CACHE_DIR": lab.folder / host.namespace})
        assert "3 of 3 calls spread" in server.finish() and "set aside" not in server.output
        return (home.bytes()[0] - before) / FROZEN

    assert 0.8 < run(hosts) < 1.7
    files = sorted((lab.folder / hosts[0].namespace / "tensors").iterdir())
    assert run(hosts) < 0.02
    with open(files[0], "r+b") as file:
        file.write(b"damage")
    assert 0.4 < run(hosts[:1]) < 0.6
    # A weight that the script changes later is written over its mapping, and not into its file.
    run(hosts[:1], "changes")
    assert [hashlib.sha256(each.read_bytes()).hexdigest() for each in files] == [each.name for each in files]


def test_a_worker_on_a_slow_link_does_not_hold_up_the_first_copy_of_another(lab, lan):
    home, quick, slow = lan(3, "1gbit").hosts
    slow.rate("20mbit")
    script = (
        SCRIPT.partition("    expected =")[0] + "    model = paramserver.parallel(model)\n    while True: model(x[0])"
    )
    server = lab.parallel_server(lab.script(script), options=["--min-workers", 2], host=home)
    for host in (quick, slow):
        lab.bare_worker(server, ["--cache", 0], host=host)
    until(lambda: quick.bytes()[1] > 0.8 * FROZEN, lambda: server.output)
    assert slow.bytes()[1] < FROZEN / 2


@pytest.fixture
def tensors(monkeypatch, tmp_path):
    monkeypatch.setenv("PARAMSERVER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "LEFT_FREE", 0)
    return [(hashlib.sha256(each.numpy()).digest(), each) for each in torch.randn(4, 25, 10).unbind()]


def held(tensors):
    return [(found := TensorCache(1).recall(*each)) is not None and found.equal(each[1]) for each in tensors]


def test_the_least_recently_used_make_room_but_never_those_of_this_run(tensors, tmp_path, said):
    for age, each in enumerate(tensors[:2]):
        TensorCache(2000).keep(*each)
        os.utime(tmp_path / "tensors" / each[0].hex(), (age, age))
    run = TensorCache(2000)
    run.recall(*tensors[0]), run.keep(*tensors[2]), run.keep(*tensors[3])
    assert held(tensors) == [True, False, True, False] and "--cache is too small" in said[0]


def test_other_bytes_are_not_kept_under_a_digest_and_half_a_file_is_dropped(tensors, tmp_path):
    TensorCache(10**6).keep(tensors[0][0], tensors[1][1])
    assert not list((tmp_path / "tensors").iterdir())
    for size in (500, 0):
        TensorCache(10**6).keep(*tensors[0])
        assert held(tensors)[0]
        os.truncate(tmp_path / "tensors" / tensors[0][0].hex(), size)
        assert not held(tensors)[0]


def test_a_recalled_tensor_keeps_no_file_open_and_is_written_apart_from_it(tensors, tmp_path):
    TensorCache(10**6).keep(*tensors[0])
    recalled = TensorCache(10**6).recall(*tensors[0])
    assert not [each for each in psutil.Process().open_files() if tensors[0][0].hex() in each.path]
    assert recalled.equal(tensors[0][1]) and not recalled.zero_().any() and held(tensors)[0]


def test_a_disk_that_is_nearly_full_is_left_alone(tensors, monkeypatch, said):
    monkeypatch.setattr(cache, "LEFT_FREE", 1 << 60)
    TensorCache(10**6).keep(*tensors[0])
    assert not held(tensors)[0] and "the disk is nearly full" in said[0]


def test_a_size_is_read_as_people_write_it():
    given = ["0", "500MB", " 1.5 g", "2GiB", "20gb", "7B"]
    assert [settings.parse("cache", each, given_as="--cache") for each in given] == [0, 5e8, 1.5e9, 2 << 30, 2e10, 7]
    for wrong in ("20", "-1GB", "much"):
        with pytest.raises(UsageError, match="a size with its unit"):
            settings.parse("cache", wrong, given_as="--cache")


def test_a_transfer_shows_its_progress_only_once_it_has_taken_a_few_seconds(engine, said, monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    for now in range(10):
        engine.host.preparing("den-pc", f"getting Net: {now} MB of 10 MB", quietly=True)
    assert said == [f'Worker "den-pc" is getting Net: {at} MB of 10 MB, after {at} s.' for at in (3, 8)]
    engine.host.preparing("den-pc", "")
    assert not engine.host.monitor.preparing
