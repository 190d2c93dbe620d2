"""Each example learns, and uses its workers. Each bar is far above what an untrained model scores."""

import re
from pathlib import Path

import pytest

from tests.harness import ROOT, TOKEN, require

EXAMPLES = ROOT / "examples"


def figure(label, process):
    (found,) = re.findall(rf"{label}: ([\d.]+)", process.output)
    return float(found)


@pytest.fixture
def fashion_mnist():
    require(Path("/usr/share/datasets/fashion-mnist").is_dir(), "needs Debian's dataset-fashion-mnist")
    return EXAMPLES / "fashion_mnist.py"


def alone(lab, example, *argv):
    process = lab.start("python", EXAMPLES / example, *argv)
    process.finish()
    return process


def all_spread(server):
    """The number of targets, if workers computed a part of every call of each."""
    reports = re.findall(r"([\d,]+) of ([\d,]+) calls? spread(.*)", server.output)
    for spread, calls, rest in reports:
        assert spread == calls and re.fullmatch(r", and workers computed [3-6]\d% of their samples.", rest), rest
    return len(reports)


def test_fashion_mnist_learns_from_a_tenth_of_the_images(lab, fashion_mnist):
    server, _ = lab.spread(fashion_mnist, "--model", "conv", "--epochs", 1, "--samples", 6000, workers=1)
    assert figure("Test accuracy", server) > 72
    assert all_spread(server) == 1


BRIEFLY = """
    import runpy, sys
    folder = sys.argv[1]
    for example in ("gan.py --steps 3", "pinn.py --steps 3", "contrastive.py --epochs 1"):
        sys.argv = example.split()
        runpy.run_path(f"{folder}/{sys.argv[0]}", run_name="__main__")
"""


def test_the_small_parallel_examples_spread_every_call(lab):
    server, _ = lab.spread(lab.script(BRIEFLY), EXAMPLES, workers=1)
    assert all_spread(server) == 4


def test_contrastive_halves_find_each_other(lab):
    # Guessing gives 1.4%.
    assert figure("Right half among the 5 nearest of 360", alone(lab, "contrastive.py", "--epochs", 15)) > 20


@pytest.mark.slow
def test_lightning_learns_the_digits(lab):
    server, _ = lab.spread(EXAMPLES / "lightning_digits.py", "--epochs", 3, workers=1)
    assert figure("Test accuracy", server) > 85
    assert all_spread(server) == 1


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("model", "published"), [("mlp", 88.3), ("conv", 91.6)])
def test_fashion_mnist_reaches_the_published_accuracy_across_hosts(lab, lan, fashion_mnist, model, published):
    server, _ = lab.spread(fashion_mnist, "--model", model, lan=lan(3, "1gbit"), timeout=1100)
    print(server.output)
    assert figure("Test accuracy", server) >= published


@pytest.mark.parametrize(
    ("example", "package"), [("fashion_mnist.py", "dataset-fashion-mnist"), ("word_vectors.py", "fortunes")]
)
def test_absent_data_is_explained(lab, example, package):
    output = lab.start("python", EXAMPLES / example, "--data", "no-such-folder").fail()
    assert "no-such-folder" in output
    assert package in output


def test_separate_server_and_worker_programs(lab):
    options = ["--bind", "127.0.0.1:0", "--min-workers", 2, "--epochs", 5]
    server = lab.start("python", EXAMPLES / "separate/server.py", *options, env={"PARAMSERVER_TOKEN": TOKEN})
    environment = {"PARAMSERVER_SERVER": server.address, "PARAMSERVER_TOKEN": TOKEN}
    program = EXAMPLES / "separate/worker.py"
    for process in (lab.start("python", program, env=environment), lab.worker(server, program), server):
        process.finish()
    assert figure("Test accuracy", server) > 90


@pytest.mark.parametrize("mode", ["async", "hogwild"])
def test_a3c_learns_to_balance(lab, mode):
    server, _ = lab.train(EXAMPLES / "a3c.py", "--rounds", 3, options=["--mode", mode])
    # An untrained policy lasts about 22 moves. No two runs are alike in these modes, and a policy can fall back.
    assert max(map(float, re.findall(r"updates: ([\d.]+)", server.output))) > 80


def test_pinn_matches_the_exact_solution(lab):
    assert figure("Largest error", alone(lab, "pinn.py", "--steps", 300)) < 0.02


def test_every_branch_learns_even_the_rare_one(lab):
    server, _ = lab.train(EXAMPLES / "branches.py", "--epochs", 3)
    # Always answering 0 would be off by 0.25 for multiply, and by more for the others.
    for operation in ("add", "maximum", "multiply"):
        assert figure(f"Mean error of {operation}", server) < 0.08


def test_word_vectors_tell_neighbours_from_decoys(lab):
    require(Path("/usr/share/games/fortunes/science").is_file(), "needs Debian's fortunes")
    server, _ = lab.train(EXAMPLES / "word_vectors.py", "--limit", 120)
    assert figure("Decoys beaten in unseen text", server) > 57


def test_gan_draws_the_whole_circle(lab):
    server = alone(lab, "gan.py", "--steps", 500)
    assert figure("Within 0.15 of the circle", server) > 60
    assert figure("Emptiest of 12 sectors", server) > 1
