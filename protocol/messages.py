"""Every message on the wire. docs/protocol.md tells the order in which they go."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from paramserver.protocol import limits

VERSION = 1
"""Raised by any change that an older peer would misread. Hello.protocol, Refusal, Inquiry and Status never change."""

PROBE_PIECE = 1 << 20
PROBE_TOTAL = 400 << 20
"""Bytes that one connection may spend on measuring its link: a second and a half each way at 1 Gbit."""

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=limits.DIMENSIONS)]
Metrics = Annotated[dict[str, tuple[float, float]], Meta(max_length=limits.METRICS + 1)]
"""By name, a weighted sum and its weight."""

Position = tuple[Count, Count, Count]
"""A place in the script: which top-level loop, which epoch of it, and which call of `batches` or `steps` in that."""

Hyperparameters = list[dict[str, float | bool | tuple[float, ...]]]
"""For each parameter group, of each optimizer in turn."""


class TensorSpec(Struct, array_like=True, frozen=True):
    name: str
    dtype: str
    shape: Shape
    buffer: bool


class Part(Struct, array_like=True, frozen=True):
    dtype: str
    shape: Shape


class Entry(Struct, array_like=True, frozen=True):
    """One tensor of the manifest, in some form that takes one or more dense parts."""

    index: Count
    form: str
    parts: Annotated[tuple[Part, ...], Meta(max_length=8)]


class SegmentName(Struct, array_like=True, frozen=True):
    process: Count
    descriptor: Count
    secret: bytes


class Payload(Struct, omit_defaults=True):
    """The tensors that come with a message: in its second frame, in a finished transfer, or in shared memory."""

    entries: Annotated[list[Entry], Meta(max_length=2 * limits.TENSORS)]
    size: Count
    transfer: Count | None = None
    segment: SegmentName | None = None


class Source(Struct, frozen=True):
    """What a loop runs over, as far as two machines can compare it."""

    kind: str
    length: Count | None = None
    subset: bytes | None = None
    """A digest of which samples a Subset picks."""


class Message(Struct, tag_field="type", tag=str.lower, omit_defaults=True):
    pass


class Hello(Message):
    protocol: int
    release: str
    torch: str
    name: str
    process: bytes
    """Random, and the same when the worker reconnects."""
    manifest: Annotated[list[TensorSpec], Meta(max_length=limits.TENSORS)]
    worker: Count | None = None
    """The id it had before."""
    machine: str = ""
    """The same for workers that share processors."""
    network: str | None = None
    probe: SegmentName | None = None
    """If the server can open this, the two can share memory."""
    has_optimizer: bool = False


class Welcome(Message):
    worker: Count
    seed: Count
    mode: str
    timeout: Seconds
    shares_memory: bool
    clip_norm: float | None = None
    weights: Payload | None = None
    """In hogwild, the parameters that all processes update."""


class Refusal(Message):
    reason: str


class Expired(Message):
    """The server has given up on this connection. The worker may join again on a new one."""


class Heartbeat(Message):
    pass


class Offer(Message):
    transfer: Count
    size: Count


class Credit(Message):
    """The receiver has `received` bytes, and room for a window beyond them."""

    transfer: Count
    received: Count


class Chunk(Message):
    transfer: Count
    offset: Count


class LoopOpened(Message):
    position: Position
    source: Source
    groups: list[list[Count]]
    """The tensors in each parameter group."""
    frozen: list[Count]
    version: Count


class LoopClosed(Message):
    position: Position
    version: Count
    metrics: Metrics


class Ready(Message):
    position: Position
    source: Source | None
    """None from a worker that takes indices and has no loader to compare."""
    lookahead: Annotated[int, Meta(ge=0, le=limits.LOOKAHEAD)]
    digests: list[tuple[Count, bytes]] | None = None
    """Set if it does not hold what the server last sent: digests of its frozen tensors, to spare sending those."""


class Compute(Message):
    lease: Count
    position: Position
    version: Count
    turns: list[list[Any]]
    """For each step that the worker takes, the dataset's indices."""
    upcoming: list[list[Any]]
    rates: list[Hyperparameters]
    """For each turn, what differs from the turn before."""
    neighbours: Count = 1
    """How many processes compute on the worker's machine at once."""
    suspect: bool = False
    """Another worker did not finish this share. Wait for Started to be echoed, so that a crash on it is on record."""
    codec: str | None = None
    counted: bool = False
    """Whether the worker's previous push counted, so that it keeps what its codec left out of that."""
    payload: Payload | None = None


class Started(Message):
    lease: Count


class Cancel(Message):
    lease: Count


class Push(Message):
    lease: Count
    weight: Annotated[float, Meta(ge=0, le=1e30)]
    samples: Count
    metrics: Metrics
    busy: Seconds
    loading: Seconds
    """The part of `busy` spent waiting for data."""
    payload: Payload | None = None
    turns: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    """How many of the lease's turns it took, if the worker's own data ran out before the last."""


class HandBack(Message):
    lease: Count
    exhausted: bool = False
    busy: Seconds = 0.0
    samples: Count = 0
    """How far it got with a cancelled lease, which still tells its speed."""


class ScriptWarning(Message):
    """Something in the worker's script that the person at the server should know of."""

    text: str


class Goodbye(Message):
    error: str | None = None
    misuse: bool = False
    """The error is a mistake in how the script uses paramserver, which no sample is to blame for."""


class Inquiry(Message):
    """In place of Hello, from `paramserver check` or `status`."""


class Status(Message):
    protocol: int
    release: str
    figures: str
    """As JSON."""


class Probe(Message):
    """Measures the link. Its second frame is ignored, and the server answers with a Probe and `wanted` bytes."""

    wanted: Annotated[int, Meta(ge=0, le=PROBE_PIECE)] = 0


AnyMessage = (
    Hello
    | Welcome
    | Refusal
    | Expired
    | Heartbeat
    | Offer
    | Credit
    | Chunk
    | LoopOpened
    | LoopClosed
    | Ready
    | Compute
    | Started
    | Cancel
    | Push
    | HandBack
    | ScriptWarning
    | Goodbye
    | Inquiry
    | Status
    | Probe
)
