import pytest
import torch

from tests.harness import Lab, Lan

torch.set_num_threads(1)


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def lan():
    """`lan(hosts, rate="full")` makes a private network."""
    made = []

    def make(hosts, rate="full"):
        made.append(Lan(hosts, rate))
        return made[-1]

    yield make
    for network in made:
        network.close()
