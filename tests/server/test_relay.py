"""The relay, under any order of offers, attachments, ends and failures."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from paramserver.protocol import limits
from paramserver.server import relay as relays
from paramserver.server.relay import Relay

FAILED = (0, [])


def attached(shares):
    relay, heard = Relay(shares), [[] for _ in range(shares)]
    for place, inbox in enumerate(heard):
        relay.attach(place, lambda *exchange, inbox=inbox: inbox.append(exchange))
    return relay, heard


def test_a_share_is_sent_the_others_parts_before_it_has_offered_its_own():
    relay, heard = attached(3)
    relay.offer(0, 7, b"a")
    assert heard == [[], [], []]
    relay.offer(2, 7, b"c")
    assert heard == [[], [(7, [b"a", b"", b"c"])], []]
    relay.offer(1, 7, b"b")
    assert heard == [[(7, [b"", b"b", b"c"])], [(7, [b"a", b"", b"c"])], [(7, [b"a", b"b", b""])]]


@pytest.mark.parametrize(
    "second",
    [
        lambda relay: relay.offer(1, 8, b"b"),
        lambda relay: relay.offer(1, 7, bytes(limits.EXCHANGE_BYTES)),
        lambda relay: relay.end(1),
        lambda relay: [relay.offer(0, number, b"a") for number in (8, 9)],
    ],
    ids=["another number", "too large", "an end", "two ahead"],
)
def test_everyone_hears_once_of_a_failure_and_so_does_a_late_comer(second):
    relay, heard = attached(3)
    relay.offer(0, 7, b"a")
    second(relay)
    assert relay.failed
    relay.fail()
    relay.offer(2, 7, b"c")
    assert heard[0] == heard[2] == [FAILED]
    relay.attach(2, lambda *exchange: heard[2].append(exchange))
    assert heard[2] == [FAILED, FAILED]


def test_a_share_that_ends_after_its_last_offer_fails_nobody():
    relay, heard = attached(3)
    relay.offer(1, 7, b"b")
    relay.end(1)
    relay.offer(0, 7, b"a")
    relay.offer(2, 7, b"c")
    assert not relay.failed and list(map(len, heard)) == [1, 0, 1]


@pytest.mark.parametrize("last", [lambda relay: relay.offer(2, 7, b"c"), Relay.fail], ids=["served", "failed"])
def test_a_share_is_held_from_its_offer_until_it_is_let_go(monkeypatch, last):
    clock = SimpleNamespace(now=10.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(relays, "time", clock)
    relay, _ = attached(3)
    for clock.now, place in [(11.0, 0), (13.0, 1)]:
        relay.offer(place, 7, b"part")
    clock.now = 17.0
    last(relay)
    assert relay.held == [6.0, 4.0, 0.0]


class Share:
    """As a real one behaves: it waits at each exchange, and ends after its last or after a failure."""

    def __init__(self, relay, place, numbers):
        self.relay, self.place, self.numbers = relay, place, numbers
        self.heard, self.offered = [], 0
        self.attached = self.ended = self.lost = False

    def moves(self):
        if not self.attached:
            yield self.attach
        if not self.ended and (len(self.heard) >= self.offered or FAILED in self.heard):
            yield self.end if FAILED in self.heard or self.offered == len(self.numbers) else self.offer

    def attach(self):
        self.attached = True
        self.relay.attach(self.place, self.hear)

    def hear(self, *exchange):
        assert not self.ended and FAILED not in self.heard
        self.heard.append(exchange)

    def offer(self):
        self.offered += 1
        self.relay.offer(self.place, self.numbers[self.offered - 1], part(self.place, self.offered - 1))

    def end(self):
        self.ended = True
        self.relay.end(self.place)


def part(place, index):
    return f"{place} {index}".encode()


def simulate(seed):
    chance = random.Random(seed)
    relay, usual = Relay(chance.randint(2, 5)), list(range(1, chance.randint(1, 7)))
    shares = [Share(relay, place, usual) for place in range(len(relay.offers))]
    fault, odd = chance.choice([None, None, "lost", "failure", "path"]), chance.choice(shares)
    if fault == "path":
        odd.numbers = chance.choice([[*usual, 99], [99, *usual[1:]], [*usual[:-1], 99], usual[:-1] if usual else [99]])
    while moves := [move for share in shares for move in share.moves()]:
        if fault in ("lost", "failure") and not odd.ended and chance.random() < 0.05:
            odd.lost = fault == "lost"
            odd.end() if odd.lost else relay.fail()
        else:
            chance.choice(moves)()
    assert all(share.ended for share in shares), "nobody waits for ever"
    for share in shares:
        for index, (number, parts) in enumerate(each for each in share.heard if each != FAILED):
            assert parts == [b"" if other is share else part(other.place, index) for other in shares]
            assert all(other.numbers[index] == number for other in shares if other is not share)
        assert relay.failed or share.lost or len(share.heard) == len(usual)
    if fault != "failure":
        assert relay.failed == (fault == "path" or odd.offered < max(share.offered for share in shares))
    return fault, relay.failed


def test_in_any_order_each_share_gets_the_others_parts_or_hears_of_failure():
    seen = Counter(map(simulate, range(3000)))
    assert seen.keys() >= {(None, False), ("lost", False), ("lost", True), ("failure", True), ("path", True)}
    assert (None, True) not in seen


def test_the_simulation_catches_a_relay_that_lets_a_share_wait_for_one_that_has_ended(monkeypatch):
    monkeypatch.setattr(Relay, "end", lambda self, place: (self._receivers.pop(place, None), self.ended.add(place)))
    with pytest.raises(AssertionError, match="nobody waits for ever"):
        list(map(simulate, range(100)))
