import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paramserver.protocol.codecs import lowrank
from paramserver.protocol.codecs.coding import Encoded, add_scaled, add_to, decode, encode, factors, wire_bytes
from paramserver.protocol.codecs.lowrank import LowRank
from paramserver.protocol.codecs.schemes import AUTO_CANDIDATES, MAX_RANK, NAMES, scheme
from paramserver.protocol.errors import ProtocolError, UsageError
from paramserver.protocol.tensors.average import Average, Product

SPECS = ["bf16", "fp16", "int8", "int4", "lowrank:1", "lowrank:4"]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
QUICK = settings(max_examples=40, derandomize=True, deadline=None, database=None)

every_spec = pytest.mark.parametrize("spec", SPECS)
shapes = st.one_of(
    st.lists(st.integers(0, 9), max_size=5).map(tuple),
    st.tuples(st.integers(2000, 5000)),
    st.tuples(st.integers(40, 120), st.integers(40, 120)),
    st.tuples(st.integers(10, 60), st.integers(20, 40), st.integers(1, 3), st.just(3)),
)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def bits(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def round_trip(spec, tensor, memory=None):
    return decode(encode(spec, tensor, {} if memory is None else memory), tensor.shape, tensor.dtype)


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


@st.composite
def tensors(draw):
    """Finite tensors of any float dtype and memory layout, from all zeros to the ends of the dtype's range."""
    shape, dtype = draw(shapes), draw(st.sampled_from(FLOATS))
    info = torch.finfo(dtype)
    size = draw(st.sampled_from([1.0, 0.0, info.max, info.max**0.5, info.tiny, info.tiny * info.eps * 4]))
    tensor = (noise(*shape, seed=draw(st.integers(0, 99))).double().clamp(-1, 1) * size).to(dtype)
    if len(shape) > 1 and draw(st.booleans()):
        tensor = tensor.transpose(0, -1).contiguous().transpose(0, -1)
    return tensor


@every_spec
@QUICK
@given(tensor=tensors())
def test_any_finite_tensor_comes_back_finite_in_the_promised_bytes(spec, tensor):
    before = tensor.clone()
    encoded = encode(spec, tensor, {})
    decoded = decode(encoded, tensor.shape, tensor.dtype)

    assert torch.equal(tensor, before)
    assert (decoded.shape, decoded.dtype) == (tensor.shape, tensor.dtype)
    assert decoded.isfinite().all()
    assert tensor.any() or not decoded.any()
    assert sum(part.nbytes for part in encoded.parts) == wire_bytes(spec, tensor.shape, tensor.dtype) <= tensor.nbytes

    target = torch.ones_like(tensor)
    add_to(target, encoded)
    assert torch.equal(target, 1 + decoded)


@every_spec
@QUICK
@given(tensor=tensors(), bad=st.sampled_from([math.nan, math.inf, -math.inf]), place=st.integers(0, 10**6))
def test_a_value_that_is_not_finite_is_never_hidden(spec, tensor, bad, place):
    if tensor.numel() == 0:
        return
    memory = {}
    encode(spec, torch.zeros_like(tensor), memory)
    damaged = tensor.contiguous().clone()
    damaged.view(-1)[place % tensor.numel()] = bad
    assert not round_trip(spec, damaged, memory).isfinite().all()
    assert round_trip(spec, tensor, memory).isfinite().all()


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize(("spec", "error"), [("bf16", 0.003), ("int8", 0.01), ("int4", 0.16), ("lowrank:8", 0.16)])
def test_error_is_small_at_any_magnitude(spec, error, size):
    # More than one piece of decoding, with an odd number of rows and columns together.
    matrix = noise(701, 6) @ noise(6, 400, seed=1) * size
    assert relative_error(round_trip(spec, matrix), matrix) < error


def test_fp16_rounds_as_torch_does_but_saturates():
    tensor = noise(3000) * 40_000
    assert torch.equal(round_trip("fp16", tensor), tensor.clamp(-65504, 65504).half().float())


@every_spec
def test_add_scaled_matches_float64(spec):
    target, encoded = noise(70, 90), encode(spec, noise(70, 90, seed=1), {})
    expected = target.double() - 0.3 * decode(encoded, target.shape, target.dtype).double()
    add_scaled(target, encoded, -0.3)
    assert relative_error(target, expected) < 1e-6


@pytest.mark.parametrize("specs", [["lowrank:4"] * 3, ["lowrank:4"] * 70, ["lowrank:4", "int8", "lowrank:2"] * 25])
def test_factors_average_as_their_products_do(specs):
    pushes = [(encode(spec, noise(70, 30, 3, seed=seed), {}), 1 + seed % 5) for seed, spec in enumerate(specs)]
    average, shape, total = Average(), torch.Size([70, 30, 3]), sum(weight for _, weight in pushes)
    for _ in range(2):
        for encoded, weight in pushes:
            pair = factors(encoded, shape, torch.float32)
            average.add({0: Product(*pair, shape) if pair else decode(encoded, shape, torch.float32)}, weight)
        expected = sum(decode(encoded, shape, torch.float32).double() * weight / total for encoded, weight in pushes)
        mean = average.take()[0]
        assert relative_error(mean, expected) < 1e-6
        mean.fill_(math.nan)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("rank", [1, 16, MAX_RANK])
@pytest.mark.parametrize("scale_bytes", [(0, 4), (0, 234), (230, 234)])
def test_any_factors_have_an_exact_product_in_any_order(monkeypatch, fused, rank, scale_bytes):
    if not fused:
        monkeypatch.setattr(lowrank, "_addmm_rounds_once", lambda *_: False)
    shape, generator = (MAX_RANK, MAX_RANK + 3), torch.Generator().manual_seed(0)
    (codes_shape, _), (scales_shape, _) = LowRank(rank).layout(shape)
    codes = torch.randint(-128, 128, codes_shape, generator=generator, dtype=torch.int8)
    codes[:, :8] = -120  # Both halves of this byte are -8, which gives the largest sums.
    parts = (codes, torch.randint(*scale_bytes, scales_shape, generator=generator, dtype=torch.uint8))
    left, right = LowRank(rank).factors(parts, shape)
    exact = left.double() @ right.double()

    target = noise(*shape)
    expected = target + exact.float()
    add_to(target, Encoded("lowrank", parts))

    assert torch.equal(decode(Encoded("lowrank", parts), shape, torch.float32).double(), exact)
    assert torch.equal((left.flip(1) @ right.flip(0)).double(), exact)
    assert exact[exact != 0].abs().min() >= torch.finfo(torch.float32).tiny
    assert torch.equal(bits(target), bits(expected))


@every_spec
@pytest.mark.parametrize("dtype", FLOATS)
def test_layout_and_autocast_do_not_change_the_bits(spec, dtype):
    change = noise(48, 16, 3, 3).to(dtype)
    plain = noise(48, 16, 3, 3, seed=1).to(dtype)
    parameter = torch.nn.Parameter(plain.clone(memory_format=torch.channels_last))
    add_to(plain, encode(spec, change, {}))
    with torch.autocast("cpu"):
        add_to(parameter, encode(spec, change.contiguous(memory_format=torch.channels_last), {}))
    assert torch.equal(bits(parameter.detach()), bits(plain))


def test_untouched_rows_of_an_embedding_stay_zero_and_faint_rows_keep_their_precision():
    gradient = noise(500, 3) @ noise(3, 64, seed=1)
    gradient[::2] = 0
    gradient[1::4] *= 1e-6
    decoded = round_trip("lowrank:4", gradient)
    assert not decoded[::2].any()
    assert relative_error(decoded[1::4], gradient[1::4]) < 0.2


def test_a_warm_start_improves_the_fit_and_does_not_get_stuck():
    matrix = noise(200, 2) @ noise(2, 100, seed=1) + noise(200, 100, seed=2)
    matrix[:50], matrix[:, :50] = 0, 0
    memory = {}
    encode("lowrank:2", torch.zeros(200, 100), memory)
    errors = [relative_error(round_trip("lowrank:2", matrix, memory), matrix) for _ in range(4)]
    best = float(torch.linalg.svdvals(matrix.double())[2:].norm() / matrix.norm())
    assert errors[-1] < 1.05 * best < errors[0]


def test_encoding_leaves_the_users_random_stream_alone():
    state = torch.get_rng_state()
    assert encode("lowrank:2", noise(64, 64), {}).form == "lowrank"
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("shape", "dtype", "form"),
    [
        ((10,), torch.float32, "whole"),
        ((300, 300), torch.complex64, "whole"),
        ((5000,), torch.float32, "int8"),
        ((5, 5000), torch.float32, "int4"),
        ((64, 32, 3, 3), torch.float32, "lowrank"),
        ((1, 197, 384), torch.float32, "lowrank"),
        ((2, 300, 300), torch.bfloat16, "lowrank"),
    ],
)
def test_each_shape_takes_the_form_that_suits_it(shape, dtype, form):
    assert encode("lowrank:16", torch.ones(shape, dtype=dtype), {}).form == form


@pytest.mark.parametrize("spec", [*SPECS, "whole"])
def test_a_malformed_payload_is_refused_and_changes_nothing(spec):
    target = noise(40, 60)
    form, parts = Encoded("whole", (noise(40, 60),)) if spec == "whole" else encode(spec, target, {})
    malformed = [Encoded("zip", parts), Encoded(form, ()), Encoded(form, parts[1:]), Encoded(form, (*parts, parts[0]))]
    for index, part in enumerate(parts):
        for wrong in (part.double(), part[..., :0], part[None], part.flatten()[0], torch.cat([part, part], -1)):
            malformed.append(Encoded(form, (*parts[:index], wrong, *parts[index + 1 :])))
    for encoded in malformed:
        with pytest.raises(ProtocolError):
            decode(encoded, target.shape, target.dtype)
        with pytest.raises(ProtocolError):
            add_to(target, encoded)
        with pytest.raises(ProtocolError):
            add_scaled(target, encoded, 2)
    for shape, dtype in [((40, 60), torch.int64), ((40, 60), torch.complex64), ((0, 60), torch.float32)]:
        with pytest.raises(ProtocolError):
            decode(Encoded(form, parts), shape, dtype)
    assert torch.equal(target, noise(40, 60))


@pytest.mark.parametrize(("shape", "rank"), [((40, 60), 0), ((40, 60), 41), ((600, 600), MAX_RANK + 1)])
def test_the_rank_of_a_payload_is_bounded(shape, rank):
    parts = tuple(torch.zeros(size, dtype=dtype) for size, dtype in LowRank(rank).layout(shape))
    with pytest.raises(ProtocolError, match="rank"):
        decode(Encoded("lowrank", parts), shape, torch.float32)


@pytest.mark.parametrize("local", [False, True])
def test_auto_candidates_go_from_gentlest_to_strongest(local):
    sizes = [
        sum(wire_bytes(spec, (2000, 2000), torch.float32) for spec in scheme(name, local=local))
        for name in AUTO_CANDIDATES
    ]
    assert sizes == sorted(set(sizes), reverse=True)


def test_a_name_may_be_typed_loosely():
    assert scheme(" LowRank: 08\n", local=False) == ("lowrank:8", "lowrank:8")
    assert scheme("BF16 ", local=True) == ("bf16", "bf16")


@pytest.mark.parametrize("name", ["", "zip", "int8:4"])
def test_an_unknown_name_is_refused_with_the_choices(name):
    with pytest.raises(UsageError, match=", ".join(NAMES)):
        scheme(name, local=False)


@pytest.mark.parametrize("rank", ["", "0", "-1", "1.5", "RANK", str(MAX_RANK + 1), pytest.param("9" * 5000, id="long")])
def test_a_bad_rank_is_refused_with_the_range(rank):
    with pytest.raises(UsageError, match=f"1 to {MAX_RANK}"):
        scheme(f"lowrank:{rank}", local=False)


def test_the_names_can_be_read_without_torch():
    program = "import sys, paramserver.protocol.codecs.schemes; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
