"""What a server gives workers before they join."""

from types import SimpleNamespace

from paramserver.launch import hosting
from paramserver.launch.trust import ServerKey
from paramserver.protocol import messages
from paramserver.protocol.tensors.average import Totals
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.status_client import StatusClient
from paramserver.server.listener import Listener
from paramserver.settings import Settings
from tests.harness import DEADLINE, until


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
