"""Reads metrics.jsonl a piece at a time. It may be long, damaged, or being written."""

import os
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

NAME = "metrics.jsonl"

LONGEST = 1 << 17
"""Bytes. A line with every figure that is allowed is shorter, so what is longer is damage."""

_BLOCK = 1 << 14


class Line(msgspec.Struct, gc=False):
    version: int
    epoch: int | None
    time: float
    samples: int
    loss: float | None
    metrics: dict[str, float | None]
    logged: dict[str, float | None] | None = None

    @property
    def own_loss(self) -> float | None:
        """None where `loss` only repeats what the script logged."""
        return None if self.logged and self.logged.get("loss") == self.loss else self.loss


_decode = msgspec.json.Decoder(Line).decode


def parse(text: bytes) -> Line | None:
    try:
        return _decode(text)
    except (ValueError, msgspec.DecodeError):
        return None


def size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def backwards(file: BinaryIO) -> Iterator[tuple[int, int, Line | None]]:
    """Where each line starts and ends, last first. The line is None if it is damaged or cut off."""
    start = end = size(file)
    held = b""
    while end:
        if (cut := held.rfind(b"\n", 0, len(held) - 1) + 1) or not start or len(held) > LONGEST:
            text, held = held[cut:], held[:cut]
            if not text:
                return
            yield end - len(text), end, parse(text) if text.endswith(b"\n") else None
            end -= len(text)
        else:
            count = min(start, _BLOCK)
            start = file.seek(start - count)
            held = file.read(count) + held


def sample(file: BinaryIO, start: int, end: int, count: int) -> list[Line]:
    """Evenly spaced lines. One begins at `start`."""
    found: dict[int, Line] = {}
    for part in range(count):
        file.seek(start + (end - start) * part // count)
        if part:
            file.readline(LONGEST)
        if file.tell() < end and (line := parse(file.readline(LONGEST))):
            found[line.version] = line
    return list(found.values())
