"""Compares a worker's answer for a few samples with the server's, before the worker is given any real share."""

from collections.abc import Sequence

from paramserver.parallel.engine import Engine, Unanswered, WorkerId
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares import answers, check, compute, pickling, replies
from paramserver.shares.compute import Computed, Conditions, Piece
from paramserver.shares.doubt import refuse_past_limits
from paramserver.shares.held import Held
from paramserver.shares.program import Program
from paramserver.shares.tolerance import Tolerance, close, sketches_agree

_ANOTHER_PROCESSOR = 5
"""Its kernels round differently, which two runs on one machine do not."""


def run(
    engine: Engine, program: Program, workers: Sequence[WorkerId], held: Held, piece: Piece, conditions: Conditions
) -> dict[WorkerId, str | None]:
    """For each worker that answered, why it must be set aside, or None if it passed."""
    conditions = conditions._replace(constant=True)
    request = pickling.request([piece], conditions, held.references, held.device, once=False)
    call = engine.start(program, dict.fromkeys(workers, request), backward=False, trial=True)
    try:
        expected = _on_the_server(held, piece, conditions)
        answered = call.outputs()
    finally:
        call.free()
    return {
        worker: reply.error if isinstance(reply, Unanswered) else _fault(reply, expected, held, piece)
        for worker, reply in answered.items()
        if not isinstance(reply, Unanswered) or reply.error
    }


def _on_the_server(held: Held, piece: Piece, conditions: Conditions) -> Computed:
    machine = held.machine
    # A copy, so that `requires_grad_` in the target does not reach an argument that goes whole.
    with held.isolated(piece.arguments, piece.inputs) as leaves, machine.fixed(conditions):
        computed = machine.forward(piece._replace(inputs=leaves[len(held.tensors) :]), conditions)
        if conditions.modes.gradients and (seeds := compute.probes(computed.tensors)):
            machine.backward(computed, seeds, conditions)
    refuse_past_limits("its output", computed.tensors)
    gradients = {index: leaf.grad for index, leaf in enumerate(leaves) if leaf.requires_grad}
    computed.answer.sketches = {index: answers.sketch(each) for index, each in gradients.items() if each is not None}
    return computed


def _fault(bundle: Bundle, expected: Computed, held: Held, piece: Piece) -> str | None:
    try:
        reply, tensors = replies.forward(bundle, [piece], held.machine)
    except ProtocolError as error:
        return str(error)
    if reply.doubt:
        return f"there, and not on the server, {reply.doubt[0]}"
    [answer], [found], wanted = reply.answers, tensors, expected.answer
    dtypes = expected.dtypes | {each.dtype for each in expected.tensors}
    tolerance = Tolerance.of(dtypes, [held.device.type, reply.device_type])
    values = min(_ANOTHER_PROCESSOR * tolerance.values, max(tolerance.values, 1e-2))
    noise = tolerance.noise * _ANOTHER_PROCESSOR * max((each[0] for each in wanted.sketches.values()), default=0.0)
    if not check.agree(answer.output, found, wanted.output, expected.tensors, values):
        different = "outputs"
    elif answer.sketches.keys() != wanted.sketches.keys() or not all(
        sketches_agree(answer.sketches[index], sketch, tolerance.gradients, noise)
        for index, sketch in wanted.sketches.items()
    ):
        different = "gradients"
    elif not all(
        close(found[answer.buffers[name]], expected.tensors[wanted.buffers[name]], values)
        for name in answer.buffers.keys() & wanted.buffers.keys()
    ):
        different = "buffers"
    else:
        return None
    if reply.versions:
        return f"its {different} differ from the server's, and {', and '.join(reply.versions)}. Install the same"
    return (
        f"its {different} differ from the server's for the same samples. The target may read a file or a setting that "
        "differs there, or use a change that the script made to an installed package"
    )
