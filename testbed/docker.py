"""A Docker engine of its own, in a network namespace with no route out. It shares nothing with the machine's engine.

    python -m testbed.docker docker-compose up --build

No image can be pulled and no build step can download, so bring a base image in with `docker import`. The programs and
the images are kept between runs.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from testbed import Unavailable, need_root_and, run

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paramserver-docker"
PATIENCE_SECONDS = 120
# An empty /run hides the sockets of any engine or containerd that the machine runs.
_ISOLATE = 'mount -t tmpfs tmpfs /run && ip link set dev lo up && exec "$@"'


def _fetch() -> None:
    """Debian's packages are only unpacked, since installing them would start a service. Its Compose is too old."""
    if (HOME / "fetched").exists():
        return
    need_root_and("apt-get", "micromamba")
    with tempfile.TemporaryDirectory() as folder:
        run("apt-get", "update", timeout=300)
        run("apt-get", "download", "docker.io", "containerd", "runc", "tini", folder=Path(folder), timeout=300)
        for package in Path(folder).glob("*.deb"):
            run("dpkg", "--extract", package, HOME / "engine")
    run("micromamba", "create", "-y", "-p", HOME / "compose", "-c", "conda-forge", "docker-compose<3", timeout=300)
    (HOME / "fetched").touch()


@contextmanager
def engine() -> Iterator[dict[str, str]]:
    """Gives the environment in which `docker` and `docker-compose` use this engine."""
    need_root_and("ip", "iptables", "unshare")
    HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / "lock", timeout=10 * PATIENCE_SECONDS), tempfile.TemporaryDirectory() as folder:
        _fetch()
        programs = [HOME / "engine/usr/sbin", HOME / "engine/usr/bin", HOME / "compose/bin", os.environ["PATH"]]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DOCKER_")} | {
            "PATH": os.pathsep.join(map(str, programs)),
            "DOCKER_HOST": f"unix://{folder}/socket",
            "DOCKER_CONFIG": folder,
            "DOCKER_BUILDKIT": "0",
        }
        log, settings = Path(folder, "log"), Path(folder, "daemon.json")
        settings.write_text("{}")
        dockerd = ["dockerd", f"--config-file={settings}", f"--data-root={HOME}/data", "-H", environment["DOCKER_HOST"]]
        with log.open("w") as output:
            daemon = subprocess.Popen(
                ["unshare", "--net", "--mount", "sh", "-c", _ISOLATE, "sh", *dockerd],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while subprocess.run(["docker", "info"], env=environment, capture_output=True, timeout=60).returncode:
                if daemon.poll() is not None or time.monotonic() > deadline:
                    raise OSError(f"The Docker engine did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield environment
        finally:
            daemon.terminate()
            daemon.wait(PATIENCE_SECONDS)


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    try:
        with engine() as variables:
            sys.exit(subprocess.run(sys.argv[1:], env=variables).returncode)
    except Unavailable as reason:
        sys.exit(f"The private Docker engine {reason}.")
