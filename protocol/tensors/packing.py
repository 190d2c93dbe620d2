"""Packs a piece of a bucket into fewer bytes, and loses no bit.

The elements are split into byte planes, and each plane is entropy-coded alone. The plane that holds a float's
exponent, or the high bytes of a small difference, then takes a few bits an element.
"""

import functools
import struct
import threading
import time

import numpy as np
import zstandard

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Elements

_WORTHWHILE = 0.95

# Trained values seldom repeat, so the search for matches is cut to what still finds runs of zeros.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=6, search_log=1, min_match=7, target_length=0, write_content_size=1
)


class _Coders(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_coders = _Coders()


def pack(data: memoryview, elements: Elements) -> bytes | None:
    """None if it would save next to nothing. The length must be a multiple of the elements' size."""
    kind, width = elements[0], int(elements[1])
    values = np.frombuffer(data, f"<u{width}")
    if kind == "f":
        # The sign moves to the low end, so that the top byte is exponent alone.
        values = (values << 1) | (values >> (8 * width - 1))
    elif kind == "d":
        # Zigzag: a small negative difference gets zeros in its high bytes too.
        values = (values << 1) ^ (values.view(f"<i{width}") >> (8 * width - 1)).view(values.dtype)
    planes = np.ascontiguousarray(values.view(np.uint8).reshape(-1, width).T)
    coded = [_coders.compressor.compress(plane.data) for plane in planes]
    packed = b"".join([struct.pack(f"<{width}I", *map(len, coded)), *coded])
    return packed if len(packed) < _WORTHWHILE * len(data) else None


def unpack(packed: memoryview, elements: Elements, into: memoryview) -> None:
    """Fill `into`, or raise ProtocolError. It takes no more memory than twice that, whatever `packed` declares."""
    kind, width = elements[0], int(elements[1])
    count, offset = len(into) // width, 4 * width
    try:
        lengths = struct.unpack_from(f"<{width}I", packed)
        if offset + sum(lengths) != len(packed) or len(into) % width or not count:
            raise ValueError("their lengths do not add up")
        columns = np.frombuffer(into, np.uint8).reshape(count, width)
        for column, length in enumerate(lengths):
            plane, offset = packed[offset : offset + length], offset + length
            if zstandard.frame_content_size(plane) != count:
                raise ValueError("they declare another size")
            columns[:, column] = np.frombuffer(_coders.decompressor.decompress(plane), np.uint8)
    except (ValueError, struct.error, zstandard.ZstdError) as error:
        raise ProtocolError(f"damaged packed bytes ({error})") from None
    values = np.frombuffer(into, f"<u{width}")
    if kind != "b":
        low = values << (8 * width - 1) if kind == "f" else np.negative(values & 1)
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
