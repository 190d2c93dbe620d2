"""The cluster of docker-compose.yml, run for real beside a private Docker engine."""

import hashlib
import re
import subprocess

import pytest

from testbed import docker
from tests.harness import ROOT, available
from tests.product import base_image

# The engine keeps its images, so the base is imported once for each set of installed files.
SESSION = """
set -euo pipefail
docker image inspect "$BASE_IMAGE" >/dev/null 2>&1 ||
  tar --create --dereference --no-recursion --files-from "$BASE_FILES" |
  docker import --change "ENV $BASE_ENVIRONMENT" - "$BASE_IMAGE"
trap 'docker-compose down --volumes --timeout 0' EXIT
timeout 150 docker-compose up --no-color --exit-code-from server "$@"
"""

LATE_FAILURE = """
import atexit, sys, time, torch, paramserver

model = torch.nn.Linear(1, 1)
run = paramserver.join(model, torch.optim.SGD(model.parameters(), lr=0.1))
for _ in run.steps(3):
    loss = model(torch.ones(1)).sum()
    loss.backward()
    run.step(loss)
atexit.register(time.sleep, 3)  # A slow exit, during which the workers have already heard of the failure.
print("Evaluated version", run.version)
sys.exit(7)
"""

PARALLEL = """
import torch, paramserver

model = paramserver.parallel(torch.nn.Linear(1, 1), shares="even")
model(torch.ones(6, 1)).sum().backward()
print("Gradient", model.bias.grad.item())
"""

# One engine serves all the tests, so they must not run side by side.
pytestmark = [pytest.mark.timeout(420), pytest.mark.xdist_group("docker")]


@pytest.fixture(scope="module")
def engine():
    with available(), docker.engine() as environment:
        yield environment


@pytest.fixture(scope="module")
def compose_up(tmp_path_factory, engine):
    listing = tmp_path_factory.mktemp("docker") / "files"
    listing.write_text("\n".join(base_image.files()))
    # The names of the .dist-info folders hold the versions. Compiled files come and go, and change nothing.
    sources = [path for path in listing.read_text().splitlines() if "__pycache__" not in path]
    tag = hashlib.sha256(repr((sources, base_image.ENVIRONMENT)).encode()).hexdigest()[:12]
    base = {
        "BASE_IMAGE": f"paramserver-test-base:{tag}",
        "BASE_FILES": str(listing),
        "BASE_ENVIRONMENT": base_image.ENVIRONMENT,
        "COMPOSE_PROJECT_NAME": "paramserver-test",
    }

    def up(*options, **variables):
        return subprocess.run(
            ["bash", "-c", SESSION, "session", "--build", *options],
            cwd=ROOT,
            env=engine | base | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=400,
        )

    return up


def test_a_scaled_cluster_trains_the_demo(compose_up):
    cluster = compose_up("--scale", "worker=3", MIN_WORKERS="3")

    assert cluster.returncode == 0, cluster.stdout
    assert float(re.search(r"server-1 +\| Test accuracy: ([\d.]+)%", cluster.stdout)[1]) > 93


def own_script(folder, text):
    (folder / "train.py").write_text(text)
    mount = f'{{volumes: ["{folder}/train.py:/app/train.py:ro"]}}'
    (folder / "own-script.yml").write_text(f"services: {{server: {mount}, worker: {mount}}}")
    return f"docker-compose.yml:{folder}/own-script.yml"


@pytest.mark.slow
def test_workers_get_the_key_of_a_parallel_script_from_the_cluster(compose_up, tmp_path):
    cluster = compose_up(MIN_WORKERS="2", COMPOSE_FILE=own_script(tmp_path, PARALLEL))

    assert cluster.returncode == 0 and "Gradient 6.0" in cluster.stdout, cluster.stdout
    assert "1 of 1 call spread, and workers computed 67%" in cluster.stdout


def test_the_cluster_exits_with_the_status_of_a_server_that_outlasts_its_workers(compose_up, tmp_path):
    cluster = compose_up("--scale", "worker=1", COMPOSE_FILE=own_script(tmp_path, LATE_FAILURE))

    assert "Evaluated version 3" in cluster.stdout, cluster.stdout
    assert cluster.returncode == 7, cluster.stdout
