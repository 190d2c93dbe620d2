"""Packing loses no bit, and bad packed bytes cost an error and little memory."""

import struct
import tracemalloc
from typing import get_args

import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Elements
from paramserver.protocol.tensors import buckets, numerics, packing
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.server.publisher import Publisher
from paramserver.worker.weights import WeightLoader
from tests.protocol.properties import seeded

SPECIAL = [0.0, -0.0, float("nan"), -float("nan"), float("inf"), -float("inf"), 1e-45, 5e-324]
PADDING = bytes(4096)
"""Makes any bytes worth packing."""


def round_trip(data, elements):
    packed, back = packing.pack(memoryview(data), elements), bytearray(len(data))
    packing.unpack(memoryview(packed), elements, memoryview(back))
    return bytes(back)


def any_bits(raw, dtype):
    tensor = torch.frombuffer(bytearray(raw + PADDING), dtype=dtype)
    if dtype.is_floating_point:
        tensor[-len(SPECIAL) :] = torch.tensor(SPECIAL, dtype=torch.float64).to(dtype)
    return tensor


@seeded
@given(st.binary(min_size=256, max_size=256))
def test_any_bits_come_back_whatever_they_are_taken_for(raw):
    assert all(round_trip(raw + PADDING, elements) == raw + PADDING for elements in get_args(Elements))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@seeded
@given(st.binary(min_size=64, max_size=64))
def test_every_dtype_comes_back_with_nan_and_negative_zero(raw):
    for dtype in buckets.DTYPES.values():
        sent = any_bits(bytes(byte & 1 for byte in raw) if dtype is torch.bool else raw, dtype)
        bucket = buckets.pack([Item(0, SET, (sent,))])
        assert round_trip(bucket.data, bucket.elements) == sent.view(torch.uint8).numpy().tobytes()


@seeded
@given(st.lists(st.binary(min_size=64, max_size=64), min_size=3, max_size=4))
def test_a_difference_leads_from_any_bits_to_any_others(versions):
    for dtype in (dtype for dtype in buckets.DTYPES.values() if dtype.is_floating_point):
        served = {0: any_bits(versions[0], dtype)}
        publisher, loader, held = Publisher(served.get), WeightLoader(), torch.empty_like(served[0])
        for number, raw in enumerate(versions):
            served[0] = any_bits(raw, dtype).roll(number)
            publisher.publish({0: None})
            (item,) = buckets.unpack(publisher.buckets_for(0, [0], packs=True)[0].bucket)
            loader.load(item, held)
            assert numerics.digest(held) == numerics.digest(served[0])
        assert item.form == buckets.DIFFERENCE


@pytest.mark.parametrize("elements", get_args(Elements))
def test_any_number_of_noisy_low_bytes_comes_back(elements):
    width = int(elements[1])
    for noisy in range(width):
        planes = torch.randint(256, (5000, width), dtype=torch.uint8, generator=torch.Generator().manual_seed(noisy))
        planes[:, noisy:] = 0
        data = planes.numpy().tobytes()
        assert packing.pack(memoryview(data), elements)[0] == noisy or elements[0] != "b"
        assert round_trip(data, elements) == data


def test_gradients_and_small_changes_shrink():
    weights = torch.randn(1 << 15, generator=torch.Generator().manual_seed(0))
    change = (weights + 1e-4 * weights.roll(1)).view(torch.int32) - weights.view(torch.int32)
    assert len(packing.pack(weights.numpy().data.cast("B"), "f4")) < 0.86 * weights.nbytes
    assert len(packing.pack(change.numpy().data.cast("B"), "d4")) < 0.5 * weights.nbytes


GOOD = packing.pack(memoryview(bytes(range(256)) + PADDING), "f4")


@seeded
@given(st.integers(0, len(GOOD) - 1), st.binary(max_size=3), st.integers(0, 3))
def test_damaged_bytes_are_an_error_or_fill_exactly_their_place(at, new, cut):
    memory = bytearray(b"\xaa" * (256 + len(PADDING) + 16))
    try:
        packing.unpack(memoryview(GOOD[:at] + new + GOOD[at + cut :]), "f4", memoryview(memory)[8:-8])
    except ProtocolError:
        pass
    else:
        assert len(new) == min(cut, len(GOOD) - at)
    assert memory[:8] == memory[-8:] == b"\xaa" * 8


@pytest.mark.parametrize("declares_size", [True, False])
def test_bytes_that_would_grow_past_their_place_are_refused_in_bounded_memory(declares_size):
    plane = zstandard.ZstdCompressor(write_content_size=declares_size).compress(bytes(64 << 20))
    tracemalloc.start()
    with pytest.raises(ProtocolError, match="damaged"):
        packing.unpack(memoryview(struct.pack("<BI", 0, len(plane)) + plane), "b1", memoryview(bytearray(4096)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
