"""Starts watched.py, and asks its server questions."""

from pathlib import Path

from paramserver.protocol.transport.addresses import server_address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.status_client import StatusClient
from tests.harness import TOKEN, until

WATCHED = Path(__file__).with_name("watched.py")


def start(lab, *arguments, workers=1, options=(), lan=None):
    """Returns the server and the workers, once all are started."""
    hosts = lan.hosts if lan else [None] * (workers + 1)
    options = ["--min-workers", max(1, workers), "--run-dir", "run", *options]
    server = lab.server(WATCHED, *arguments, options=options, host=hosts[0])
    server.wait_for("--server")
    return server, [lab.worker(server, WATCHED, *arguments, host=hosts[1 + number]) for number in range(workers)]


def ask(lab, command, address, *options, token=TOKEN, **how):
    where = ["--server", address] if address else []
    return lab.start("paramserver", command, *where, "--token", token, *options, **how)


def status_when(server, condition):
    """The status of a server on loopback, once it meets the condition."""
    with StatusClient(server_address(server.address), Keys.from_token(TOKEN), patience=60) as client:
        return until(lambda: condition(status := client.status()[1]) and status, lambda: server.output)


def stop(lab, *processes):
    (lab.folder / "stop").touch()
    return [process.finish() for process in processes]
