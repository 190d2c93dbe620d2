"""`sync` ends on the weights of one process."""

import shutil

import pytest

from tests import cases
from tests.cases import AdamW, Large, Momentum, assert_matches_reference


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("case", [Momentum, AdamW])
def test_any_number_of_workers_matches_plain_pytorch(lab, case, workers):
    lab.train(*case.argv(), workers=workers)
    assert_matches_reference(lab, case)
    assert cases.result(lab)["version"] == 15


@pytest.mark.parametrize("case", [Momentum, AdamW])
def test_alone_matches_plain_pytorch_and_writes_no_files(lab, case):
    lab.start("python", *case.argv()).finish()
    assert_matches_reference(lab, case)
    assert {path.name for path in lab.folder.iterdir()} == {"result.pt", "process-0.log"}


def test_through_shared_memory(lab):
    lab.train(*Large.argv())
    assert_matches_reference(lab, Large)


def test_across_hosts(lab, lan):
    network = lan(4, "1gbit")
    lab.train(*Large.argv(), workers=3, lan=network)
    assert_matches_reference(lab, Large)
    model_bytes = sum(weight.nbytes for weight in Large().model.parameters())
    assert all(host.bytes()[0] > 3 * model_bytes for host in network.hosts)


class Tiny(Momentum):
    samples, batch_size = 5, 2


def test_fewer_samples_than_workers(lab):
    lab.train(*Tiny.argv(), workers=3)
    assert_matches_reference(lab, Tiny)


class Accumulating(AdamW):
    epochs, samples, batch_size, max_share = 2, 30, 7, 3

    def backward(self, batch):
        assert self.run is None or len(batch[0]) <= 3
        return super().backward(batch)


@pytest.mark.parametrize("workers", [0, 2])
def test_max_share_accumulates_within_each_batch(lab, workers):
    lab.train(*Accumulating.argv()) if workers else lab.start("python", *Accumulating.argv()).finish()
    assert_matches_reference(lab, Accumulating)


def test_a_script_may_have_the_name_of_one_of_our_folders(lab):
    """Its folder comes first on the path, so a file beside it would shadow a package just as it would."""
    shutil.copy(cases.SCRIPT, lab.folder / "worker.py")
    lab.script("raise SystemExit('This protocol.py was imported.')", "protocol.py")
    env = {"PYTHONPATH": cases.SCRIPT.parent.parent}
    lab.start("paramserver", "run", "--workers", 1, "worker.py", Momentum.argv()[1], env=env, exec=True).finish()
    assert_matches_reference(lab, Momentum)
