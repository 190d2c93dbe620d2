"""What a server gives workers before they join."""

import os
import time
from types import SimpleNamespace

import pytest

from paramserver.launch import hosting
from paramserver.launch.trust import ServerKey
from paramserver.protocol import messages
from paramserver.protocol.tensors.average import Totals
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.status_client import StatusClient
from paramserver.server.listener import Listener
from paramserver.server.supplies import Supplies
from paramserver.settings import Settings
from paramserver.shares import requirements, wheels
from tests.harness import DEADLINE, until
from tests.pool.packages import install


def test_an_offer_is_answered_from_the_moment_that_the_port_is_open(monkeypatch):
    """A refusal would end a worker that was to stay."""
    keys, answers = ServerKey.new().keys, []

    def asked_at_once(*arguments):
        listener = Listener(*arguments)
        with StatusClient(listener.address, keys, DEADLINE) as client:
            until(lambda: client.loss(DEADLINE, messages.Offer(b"", ""), 1) or client.answer, "an answer")
            answers.append(client.answer)
        return listener

    monkeypatch.setattr(hosting, "Listener", asked_at_once)
    settings, figures = Settings(bind=Address("127.0.0.1", 0)), SimpleNamespace(version=0, totals=Totals())
    host = hosting.Host(settings, None, figures, keys=keys, admission=SimpleNamespace(run=b""), largest_bucket=0)
    host.close(None)
    assert isinstance(answers[0], messages.Needs)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda package, _: (package / "results.txt").write_text("0.93"), None),
        (lambda package, _: os.utime(package / "__init__.py", (1, 1)), "its code was edited during this run"),
        (
            lambda _, monkeypatch: monkeypatch.setattr(wheels, "write", lambda *_: "\udcff".encode()),
            "UnicodeEncodeError",
        ),
    ],
)
def test_a_package_is_packed_as_it_was_listed_or_else_the_worker_is_told(tmp_path, monkeypatch, said, change, cause):
    folder = install(tmp_path, "mine", "1.0", "")
    (folder / "mine-1.0.dist-info/direct_url.json").write_text('{"url": "file:///x", "dir_info": {"editable": true}}')
    monkeypatch.syspath_prepend(folder)
    need = messages.Need("mine", "1.0", digest=wheels.digest("mine"))
    monkeypatch.setattr(requirements, "of", lambda _: [need])
    supplies = Supplies(b"", list, bool, print)
    supplies.uses(["mine"])
    until(lambda: supplies.answer(b"", messages.Offer(b"", "")).ready, "the list")
    change(folder / "mine", monkeypatch)
    fetch = messages.Fetch(need.digest, 0)
    until(lambda: supplies.fetched(fetch)[0].size is not None, "the wheel")
    piece = supplies.fetched(fetch)[1]
    supplies._wheels[need.digest].close()
    assert (not piece and cause in said[0]) if cause else (piece and not said)


def test_a_package_that_was_edited_before_any_worker_asked_matches_no_workers_copy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := install(tmp_path, "mine", "1.0", "", from_folder=True))
    need = messages.Need("mine", "1.0", digest=wheels.digest("mine"))
    monkeypatch.setattr(requirements, "of", lambda _: [need])
    supplies = Supplies(b"", list, bool, print)
    supplies.uses(["mine"])
    os.utime(folder / "mine/__init__.py", (time.time(),) * 2)
    needs = until(lambda: (answer := supplies.answer(b"", messages.Offer(b"", ""))).ready and answer, "the list")
    assert [each.name for each in requirements.lacking(needs)] == ["mine"]
