import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paramserver.protocol.codecs import coding
from paramserver.protocol.codecs.coding import add_to, decode
from paramserver.protocol.codecs.feedback import Mirror, Residuals
from tests.protocol.test_codecs import FLOATS, SPECS, bits, every_spec, noise, relative_error

SHAPES = [(60, 70), (40, 12, 3, 3), (2100,), (7,)]
QUICK = settings(max_examples=10, derandomize=True, deadline=None, database=None)


def received(encoded, index, dtype=torch.float32):
    return decode(encoded[index], SHAPES[index], dtype).double()


def drain(residuals, dtype):
    """What the worker still owes, read by pushing zeros in a form that drops almost nothing."""
    residuals.spec = "int8"
    owed = [torch.zeros(shape, dtype=torch.float64) for shape in SHAPES]
    for _ in range(4):
        # With about the weight of the heaviest push, since a much lighter one carries only a part.
        encoded = residuals.encode({index: torch.zeros(shape, dtype=dtype) for index, shape in enumerate(SHAPES)}, 32)
        for index, total in enumerate(owed):
            total += 32 * received(encoded, index, dtype)
        residuals.accept()
    return owed


pushes = st.tuples(
    st.sampled_from(["accepted", "settled and accepted", "refused", "settled and refused", "NaN"]),
    st.sampled_from([1, 0, 0.5, 37]),
    st.sets(st.sampled_from(range(len(SHAPES))), max_size=2),
)


@every_spec
@QUICK
@given(history=st.lists(pushes, min_size=2, max_size=6), dtype=st.sampled_from(FLOATS))
def test_what_was_sent_plus_the_residual_is_what_was_put_in(spec, history, dtype):
    residuals = Residuals(spec)
    missing = [torch.zeros(shape, dtype=torch.float64) for shape in SHAPES]
    for step, (fate, weight, absent) in enumerate(history):
        means = {index: noise(*shape, seed=step).to(dtype) for index, shape in enumerate(SHAPES) if index not in absent}
        poison = math.nan if fate == "NaN" else 1
        encoded = residuals.encode({index: mean * poison for index, mean in means.items()}, weight)
        assert encoded.keys() == means.keys()
        if "settled" in fate:
            residuals.settle()
        if "accepted" in fate:
            residuals.accept()
            for index, mean in means.items():
                missing[index] += weight * (mean.double() - received(encoded, index, dtype))
        else:
            residuals.refuse()

    rounding = 8 * max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps) * sum(push[1] for push in history)
    for owed, expected in zip(drain(residuals, dtype), missing, strict=True):
        torch.testing.assert_close(owed, expected, rtol=0, atol=rounding)


@every_spec
def test_a_steady_gradient_gets_through_in_full(spec):
    residuals, gradient, total = Residuals(spec), noise(*SHAPES[0])[:, :1] * noise(1, 70) + noise(*SHAPES[0]) / 9, 0
    for _ in range(400):
        total += received(residuals.encode({0: gradient.clone()}, 8), 0)
        residuals.accept()
    assert relative_error(total / 400, gradient) < 0.025


def test_each_push_needs_exactly_one_verdict():
    residuals = Residuals("int8")
    with pytest.raises(RuntimeError, match="No push"):
        residuals.accept()
    residuals.encode({0: noise(4, 4)}, 1)
    residuals.encode({1: noise(4, 4)}, 1)
    with pytest.raises(RuntimeError, match="neither"):
        residuals.encode({0: noise(4, 4)}, 1)


@QUICK
@given(
    history=st.lists(st.tuples(st.sampled_from(SPECS), st.sampled_from(["on time", "late", "rejoin", "restart"]))),
    dtype=st.sampled_from(FLOATS),
)
def test_a_worker_holds_the_mirrors_bits_after_any_faults(history, dtype):
    weights = [noise(*shape).to(dtype) for shape in SHAPES]
    mirror, held, unread = Mirror("int8"), [weight.clone() for weight in weights], []
    for index, weight in enumerate(weights):
        mirror.reset(index, weight)

    for step, (spec, event) in enumerate([*history, ("lowrank:4", "late"), ("int4", "on time")]):
        if event == "restart":
            mirror.settle()
            checkpoint, mirror = mirror.tensors, Mirror(spec)
            for index, tensor in checkpoint.items():
                mirror.reset(index, tensor)
        mirror.spec = spec
        for index, weight in enumerate(weights):
            weight += noise(*weight.shape, seed=step + 1).to(dtype) / 10
            unread.append((index, mirror.advance(index, weight)))
        if event == "late":
            continue
        mirror.settle()
        if event == "rejoin":
            held = [tensor.clone() for tensor in mirror.tensors.values()]
        else:
            for index, encoded in unread:
                add_to(held[index], encoded)
        unread.clear()
        assert all(torch.equal(bits(held[index]), bits(tensor)) for index, tensor in mirror.tensors.items())


@every_spec
def test_the_mirror_catches_up_with_weights_that_stand_still(spec):
    mirror, start, weights = Mirror(spec), torch.zeros(30, 40), torch.nn.Parameter(noise(30, 40))
    mirror.reset(0, start)
    for _ in range(150):
        mirror.advance(0, weights)
    mirror.settle()
    assert relative_error(mirror.tensors[0], weights.detach()) < 0.02
    assert not start.any()


def test_small_pushes_do_not_amplify_the_residual_and_none_of_it_is_lost():
    torch.manual_seed(0)
    residuals, first = Residuals("int4"), torch.randn(64, 64)

    def push(tensor, weight):
        (encoded,) = residuals.encode({0: tensor.clone()}, weight).values()
        residuals.accept()
        return coding.decode(encoded, first.shape, first.dtype)

    owed = first - push(first, 6400)
    small = [push(torch.zeros_like(first), 128) for _ in range(2)]
    assert all(each.norm() < 2.2 * owed.norm() for each in small)
    later = [push(torch.zeros_like(first), 6400) for _ in range(3)]
    assert (sum(small) / 50 + sum(later) - owed).norm() < 0.01 * owed.norm()
