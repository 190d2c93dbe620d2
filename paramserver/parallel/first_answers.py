"""Compares a worker's answer for a few samples with the server's, before the worker is given any real share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from paramserver.parallel.remote import RemoteCall, Unanswered
from paramserver.parallel.workforce import Workforce
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.server.peer import Peer
from paramserver.shares import check, merging, pickling, replies
from paramserver.shares.answers import Node
from paramserver.shares.compute import Computed, Conditions, Piece
from paramserver.shares.doubt import refuse_past_limits
from paramserver.shares.held import Held
from paramserver.shares.program import Program
from paramserver.shares.tolerance import Tolerance, sketches_agree
from paramserver.shares.verdict import Verdict

_ANOTHER_PROCESSOR = 5
"""Its kernels round differently, which two runs on one machine do not."""


@dataclass(eq=False)
class _Asked:
    peer: Peer
    call: RemoteCall
    program: Program
    expected: Computed
    held: Held
    piece: Piece
    whole: bool
    """The call is not cut."""


class FirstAnswers:
    """For one kind of call. Only even shares wait for an answer. Otherwise it is looked at by a later call."""

    def __init__(self, workforce: Workforce, verdict: Verdict) -> None:
        self._workforce, self._verdict = workforce, verdict
        self._passed: set[Peer] = set()
        self._asked: list[_Asked] = []
        self._code = b""

    def ask_again_if_changed(self, program: Program) -> None:
        if self._code != program.code:
            self._passed, self._code = set(), program.code

    def untried(self, peers: Sequence[Peer]) -> list[Peer]:
        return [
            peer for peer in peers if peer not in self._passed and all(peer is not each.peer for each in self._asked)
        ]

    def ask(self, peers: Sequence[Peer], program: Program, held: Held, piece: Piece, conditions: Conditions) -> None:
        conditions = conditions._replace(purpose="trial")
        request = pickling.request([piece], conditions, held.references, held.device)
        calls = [self._workforce.start(program, {peer.id: request}, None, backward=False) for peer in peers]
        expected = _on_the_server(held, piece, conditions)
        for peer, call in zip(peers, calls, strict=True):
            self._asked.append(_Asked(peer, call, program, expected, held, piece, conditions.whole))

    def passed(self, peers: Sequence[Peer]) -> list[Peer]:
        """Those of `peers`, after comparing the answers that have come. A worker that fails is set aside."""
        for asked in [each for each in self._asked if self._workforce.even or each.call.answered]:
            reply = asked.call.outputs()[asked.peer.id]
            self._asked.remove(asked)
            if isinstance(reply, Unanswered):
                fault = reply.error
            elif not (fault := _fault(reply, asked, self._verdict)):
                self._passed = {peer for peer in self._passed if not peer.gone} | {asked.peer}
            if fault:
                self._workforce.set_aside(asked.peer.id, asked.program, fault)
        return [peer for peer in peers if peer in self._passed]


def _on_the_server(held: Held, piece: Piece, conditions: Conditions) -> Computed:
    with held.isolated(piece) as (isolated, leaves):
        computed = held.machine.trial(isolated, conditions, leaves)
    refuse_past_limits("its output", computed.tensors)
    return Computed(computed.answer, [each.detach() for each in computed.tensors])


def _fault(bundle: Bundle, asked: _Asked, verdict: Verdict) -> str | None:
    expected, held = asked.expected, asked.held
    try:
        reply, tensors = replies.forward(bundle, [asked.piece], held.machine)
    except ProtocolError as error:
        return str(error)
    if reply.doubt:
        return f"there, and not on the server, {reply.doubt[0]}"
    [answer], [found], wanted = reply.answers, tensors, expected.answer
    if reply.draws_on_cpu and wanted.drawn and asked.whole:
        # Its first real answer is refused for that, with the true reason.
        return None
    tolerance = Tolerance.of(verdict.dtypes, [held.device.type, reply.device_type])
    values = min(_ANOTHER_PROCESSOR * tolerance.values, max(tolerance.values, 1e-2))
    # These few samples may have had every label ignored. The server's own NaN says nothing against a worker.
    finite = {index: sketch for index, sketch in wanted.sketches.items() if all(map(math.isfinite, sketch))}
    noise = tolerance.noise * _ANOTHER_PROCESSOR * max((each[0] for each in finite.values()), default=0.0)
    nodes = [Node("list", children=[each.output, *each.summaries]) for each in (answer, wanted)]
    if not check.agree(nodes[0], found, nodes[1], expected.tensors, values):
        different = "outputs"
    elif answer.sketches.keys() != wanted.sketches.keys() or not all(
        sketches_agree(answer.sketches[index], sketch, tolerance.gradients, noise) for index, sketch in finite.items()
    ):
        different = "gradients"
    elif answer.buffers != wanted.buffers:
        different = "buffers"
    else:
        # Its results are the server's, so where it takes another path, that is its device's, version's or caches' way.
        unlike, paths = reply.versions or reply.device_type != held.device.type, (answer.path, wanted.path)
        for site in merging.differing_sites(answer, wanted, values):
            if unlike or not all(site in path and path[site][2] for path in paths):
                verdict.excused.add(site)
        verdict.seen |= answer.path.keys() - wanted.path.keys()
        return None
    if reply.versions:
        return f"its {different} differ from the server's, and {', and '.join(reply.versions)}. Install the same"
    return (
        f"its {different} differ from the server's for the same samples. The target may read a file or a setting that "
        "differs there, or use a change that the script made to an installed package"
    )
