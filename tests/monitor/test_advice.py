"""The advice names what limits a run, and its predictions hold."""

import json
import re
import shutil

import pytest
import torch

from paramserver.monitor import record
from paramserver.monitor.advice import LinkTime, advise
from paramserver.monitor.status import UpdateTiming
from tests.harness import until
from tests.monitor.observing import WATCHED, ask, start, stop
from tests.parallel.comparing import batches, float64, train
from tests.parallel.in_memory import Cluster
from tests.parallel.test_parts import Mixing


def timing(computing=0.0, loading=0.0, server=0.0, network=0.0):
    busy = computing + loading
    return UpdateTiming(busy + server + network, 1, 64, busy, loading, server, 2 * busy)


@pytest.mark.parametrize(
    ("measured", "mode", "link", "words"),
    [
        (timing(0.018, network=0.082), "sync", LinkTime(0.082, 0.002), "82%.*network; `--compress auto`.* 5 times"),
        (
            timing(0.02, network=0.08),
            "sync",
            LinkTime(0.08, None),
            r"network; `--mode local`, .* every 50 steps, .* 5 times",
        ),
        (timing(0.02, network=0.08), "local", LinkTime(0.08, None), "4 times the `--local-steps`.* 2.5 times"),
        (timing(0.004, network=0.006), "sync", LinkTime(0.0001, 0.0001), "too small.*batch 4 times.* 2.7 times"),
        (timing(0.02, loading=0.06), "sync", None, "75%.*loading data.*num_workers.* 4 times"),
        (timing(0.02, server=0.06), "sync", None, "75%.*server's update.* 2.3 times"),
    ],
)
def test_the_limit_is_named_with_its_gain(measured, mode, link, words):
    assert re.search(words, advise(measured, mode, link, 1000).text)


def test_a_parallel_run_is_told_only_of_its_own_script_and_optimizer():
    assert "between an update and the next call" in advise(timing(0.02, loading=0.06), None, None, None).text
    assert advise(timing(0.02, server=0.06), None, None, None).limit == "server"
    assert advise(timing(0.02, network=0.08), None, None, None) is None


def test_a_run_that_computes_gets_no_advice():
    assert advise(timing(0.07, 0.01, 0.01, 0.01), "sync", None, 1000) is None


@pytest.mark.slow
def test_a_slow_loader_and_a_slow_server_are_each_told_once(lab):
    runs = []
    for slow in ("--load", "--update"):
        server = lab.server(WATCHED, slow, 0.1, "--steps", 5)
        runs.append((server, lab.worker(server, WATCHED, slow, 0.1, "--steps", 5)))
    for (server, _), limit in zip(runs, ("loading data", "the server's update"), strict=True):
        server.wait_for(f"% of each step is {limit}")
    for server, worker in runs:
        assert stop(lab, server, worker)[0].count("% of each step") == 1


def measure(lab, network, arguments, *options, after, workers=1):
    """The status of a run once it has printed `after`. Without a network, all of it is on this machine."""
    server, crew = start(lab, *arguments, workers=workers, lan=network, options=options)
    server.wait_for(after)
    status = json.loads(ask(lab, "status", server.address, "--json", host=network and network.hosts[0]).finish())
    for process in (server, *crew):
        process.kill()
    shutil.rmtree(lab.folder / "run")
    return status


def test_a_second_machine_on_a_slow_link_is_explained_and_local_steps_cut_its_bytes(lab, lan):
    network, one_megabyte = lan(2, "80mbit"), ["--width", 500, "--steps", 20]
    sync = measure(lab, network, one_megabyte, after="% of each step")
    local = measure(lab, network, one_megabyte, "--mode", "local", "--local-steps", 20, after="epoch 3 done")
    assert sync["step_seconds"]["network"] > 0.7 * sum(sync["step_seconds"].values())
    [advice] = sync["advice"]
    assert "is network" in advice and "exchange every 20 steps" in advice and "one machine alone" in advice
    [before], [after] = sync["workers"], local["workers"]
    assert [each["samples"] / each["pushes"] for each in (before, after)] == [8, 160]
    # A push is one copy of the model either way, and the moves of local steps pack better than gradients.
    assert 0.5e6 < after["bytes_up"] / after["pushes"] < 1.1e6 > before["bytes_up"] / before["pushes"] > 0.7e6


def test_the_status_names_the_part_that_is_spread_or_the_remedy():
    cluster = Cluster(workers=1)
    with float64():
        train(cluster.parallel(Mixing()), data=batches(8))
        rolled = cluster.parallel(lambda x: x.roll(1, 0))
        for _ in range(8):
            rolled(torch.ones(8, 2))
    in_part, whole = cluster.workforce.accounting.spreading.values()
    assert "Mixing.body" in in_part.parts and 0 < in_part.fraction <= 1
    assert not whole.parts and "server alone, because `roll`" in whole.best_change


@pytest.mark.slow
def test_a_run_that_is_spread_is_told_the_change_that_would_help_most(lab):
    """It compares timings, so it wants an idle machine."""
    script = lab.script("""
        import time, torch, paramserver
        from paramserver.parallel import summary
        summary.SECONDS = 1
        class Paced(torch.nn.Linear):
            def forward(self, x):
                time.sleep(0.005 * len(x))
                return super().forward(x)
        model = paramserver.parallel(Paced(4, 1))
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            time.sleep(0.04)
            model(torch.randn(32, 4)).square().mean().backward()
            optimizer.step()
    """)
    lab.bare_worker(lab.parallel_server(script, options=["--run-dir", "run", "--page", "off"]))

    def advised():
        written = record.read(lab.folder / "run")
        return written and written.status["best_change"] and written.status

    status = until(advised, "the advice", timeout=40)
    assert "more loader processes" in status["best_change"]
    assert status["parallel"]["speedup"] == pytest.approx((160 + 40) / (80 + 40), rel=0.15)


LARGE = ["--width", 1000, "--steps", 200, "--compute", 0.03]
SMALL = ["--steps", 1000, "--compute", 0, "--per-sample", 0.00002]
SLOW_SERVER = ["--steps", 1000, "--compute", 0, "--per-sample", 0.002, "--update", 0.03]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "arguments", "advised", "change", "options"),
    [
        ("100mbit", LARGE, "--compress auto", [], ["--compress", "auto"]),
        ("100mbit", LARGE, "--mode local", [], ["--mode", "local"]),
        ("1gbit", LARGE, "--compress auto", [], ["--compress", "auto"]),
        ("1gbit", LARGE, "--mode local", [], ["--mode", "local"]),
        (None, SLOW_SERVER, "server's update.*times as large", ["--batch", 32], []),
        (None, SMALL, "too small.*times as large", ["--batch", 32], []),
    ],
)
def test_the_predicted_gain_is_within_a_factor_of_two(lab, lan, rate, arguments, advised, change, options):
    """It compares timings, so it wants an idle machine. `-s` shows the figures."""
    network = rate and lan(3, rate)
    before = measure(lab, network, arguments, after="% of each", workers=2)
    predicted = float(re.search(rf"{advised}.*?about ([\d.]+) times", before["advice"][0])[1])
    after = measure(lab, network, [*arguments, *change], *options, after="samples/s", workers=2)
    measured = after["samples_per_second"] / before["samples_per_second"]
    print(f"\n{rate} {advised}: predicted {predicted}, measured {measured:.1f}")
    assert predicted / 2 <= measured <= predicted * 2
