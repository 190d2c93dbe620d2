"""Tensors in a bucket arrive bit for bit, and a bad layout is refused."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paramserver.protocol import messages as m
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors import buckets, numerics
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.protocol.transport.memory import Bucket, allocate
from tests.protocol.properties import seeded


@seeded
@given(
    st.lists(
        st.tuples(
            st.sampled_from([*buckets.DTYPES, "object", ""]),
            st.lists(st.sampled_from([0, 1, 2, 3, 16, 2**31, 2**63 - 1]), max_size=4),
        ),
        max_size=3,
    ),
    st.sampled_from([0, 1, 63, 64, 128, 192, 1024]),
)
def test_any_layout_gives_tensors_inside_the_bucket_or_a_protocol_error(layout, size):
    entries = [m.ManifestEntry(0, SET, (m.DenseArray(dtype, tuple(shape)),)) for dtype, shape in layout]
    with contextlib.suppress(ProtocolError):
        items = buckets.unpack(Bucket(entries, allocate(size)))
        assert [list(item.parts[0].shape) for item in items] == [shape for _, shape in layout]
        assert sum(item.parts[0].nbytes for item in items) <= size


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", buckets.DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5,), (3, 7)])
def test_every_dtype_and_shape_arrives_bit_for_bit(name, shape):
    dtype = buckets.DTYPES[name]
    bits = torch.randint(0, 2 if name == "bool" else 256, (21 * dtype.itemsize,), dtype=torch.uint8)
    sent = bits.view(dtype)[: torch.Size(shape).numel()].view(shape[::-1]).t()
    (item,) = buckets.unpack(buckets.pack([Item(0, SET, (sent,))]))
    assert (item.parts[0].shape, item.parts[0].dtype) == (sent.shape, dtype)
    assert numerics.digest(item.parts[0]) == numerics.digest(sent)


@pytest.mark.parametrize("indices", [[[4]], [[-1]], [[0], [3]], [[0], [0], [0]]])
def test_sparse_rows_outside_their_tensor_are_refused(indices):
    values = torch.zeros(1, 3) if len(indices) == 1 else torch.zeros(1)
    with pytest.raises(ProtocolError):
        buckets.rows(Item(0, "rows", (torch.tensor(indices), values)), torch.zeros(4, 3))
