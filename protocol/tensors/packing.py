"""Packs a piece of a bucket into fewer bytes, and loses no bit.

The elements are split into byte planes, and each plane is entropy-coded alone. The plane that holds a float's
exponent, or the high bytes of a small difference, then takes a few bits an element. Low bytes that look like noise are
left as they are, which saves most of the time.
"""

import functools
import struct
import threading
import time

import numpy as np
import zstandard
from numpy.typing import NDArray

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Elements

_WORTHWHILE = 0.95

_SAMPLED, _NOISE = 128, 88
"""So many random bytes take about 101 different values. A plane that shows fewer than 88 is worth coding."""

# Trained values seldom repeat, so the search for matches is cut to what still finds runs of zeros.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=6, search_log=1, min_match=7, target_length=0, write_content_size=1
)


class _Coders(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_coders = _Coders()


def _columns(noisy: int, width: int) -> list[tuple[int, int]]:
    """The offset and size of each field of an element. Noise goes in wide fields, since each field costs a pass."""
    wide = [(noisy & -2 * size, size) for size in (4, 2, 1) if noisy & size]
    return wide + [(offset, 1) for offset in range(noisy, width)]


def _field(values: NDArray[np.unsignedinteger], offset: int, size: int) -> NDArray[np.unsignedinteger]:
    return np.ndarray(len(values), f"<u{size}", values, offset, values.itemsize)


def pack(data: memoryview, elements: Elements) -> bytes | None:
    """None if it would save next to nothing. The length must be a multiple of the elements' size."""
    kind, width = elements[0], int(elements[1])
    values = np.frombuffer(data, f"<u{width}")
    if kind != "b":
        # A float's sign moves to the low end, so that the top byte is exponent alone. A difference is zigzag-coded,
        # so that a small negative one has zeros in its high bytes too.
        signs = values.view(f"<{'u' if kind == 'f' else 'i'}{width}") >> (8 * width - 1)
        values = values + values
        values ^= signs.view(values.dtype)
    # An odd stride does not keep to one column of a matrix.
    sample = values[:: (len(values) // _SAMPLED - 1) | 1][:_SAMPLED].tobytes()
    noisy = next((plane for plane in range(width) if len(set(sample[plane::width])) < _NOISE), width)
    if noisy == width:
        return None
    fields = [(offset, _field(values, offset, size).copy().data) for offset, size in _columns(noisy, width)]
    parts = [field.cast("B") if offset < noisy else _coders.compressor.compress(field) for offset, field in fields]
    packed = b"".join([struct.pack(f"<B{len(parts)}I", noisy, *map(len, parts)), *parts])
    return packed if len(packed) < _WORTHWHILE * len(data) else None


def unpack(packed: memoryview, elements: Elements, into: memoryview) -> None:
    """Fill `into`, or raise ProtocolError. It takes no more memory than twice that, whatever `packed` declares."""
    kind, width = elements[0], int(elements[1])
    try:
        values = np.frombuffer(into, f"<u{width}")
        (noisy,) = struct.unpack_from("B", packed)
        columns = _columns(noisy, width)
        lengths, start = struct.unpack_from(f"<{len(columns)}I", packed, 1), 1 + 4 * len(columns)
        if noisy >= width or start + sum(lengths) != len(packed) or not len(values):
            raise ValueError("their lengths do not add up")
        for (offset, size), length in zip(columns, lengths, strict=True):
            part, start = packed[start : start + length], start + length
            if (length if offset < noisy else zstandard.frame_content_size(part)) != size * len(values):
                raise ValueError("they declare another size")
            field = part if offset < noisy else _coders.decompressor.decompress(part)
            _field(values, offset, size)[:] = np.frombuffer(field, f"<u{size}")
    except (ValueError, struct.error, zstandard.ZstdError) as error:
        raise ProtocolError(f"damaged packed bytes ({error})") from None
    if kind != "b":
        low = values << (8 * width - 1)
        if kind == "d":
            signed = low.view(f"<i{width}")
            signed >>= 8 * width - 1
        values >>= 1
        values ^= low


@functools.cache
def speed() -> float:
    """Bytes a second that this machine packs."""
    sample = np.random.default_rng(0).standard_normal(1 << 15, np.float32).data.cast("B")
    timings = []
    for _ in range(8):
        began = time.perf_counter()
        pack(sample, "f4")
        timings.append(time.perf_counter() - began)
    return len(sample) / max(min(timings), 1e-6)
