"""Every message on the wire. docs/protocol.md tells the order in which they go."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from paramserver.protocol import limits

VERSION = 6
"""Raised by any change that an older peer would misread. Hello.protocol, Refusal, Inquiry and Status never change, and
nor do the messages by which a worker follows a later release: Offer, Needs, Fetch and Fetched."""

PROBE_PIECE = 1 << 20
PROBE_TOTAL = 400 << 20
"""Bytes that one connection may spend on measuring its link: a second and a half each way at 1 Gbit."""

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=limits.DIMENSIONS)]
Metrics = Annotated[dict[str, tuple[float, float]], Meta(max_length=limits.METRIC_NAMES + 1)]
"""By name, a weighted sum and its weight."""

Transfers = Annotated[tuple[Count, ...], Meta(max_length=limits.TRANSFERS)]
Keys = Annotated[tuple[Count, ...], Meta(max_length=limits.TENSORS)]

Elements = Literal["b1", "b2", "b4", "b8", "f2", "f4", "f8", "d1", "d2", "d4", "d8"]
"""What most of a bucket is, for packing: plain bytes, floats or differences, and how many bytes each has."""

WeightList = list[tuple[Count, bytes | None]]
"""The buckets of weights to load, in order. Each has a digest if another worker is to forward it."""

Position = tuple[Count, Count, Count]
"""A place in the script: which top-level loop, which epoch of it, and which call of `batches` or `steps` in that."""

Hyperparameters = list[dict[str, float | bool | tuple[float, ...]]]
"""For each parameter group, of each optimizer in turn."""


class TensorSpec(Struct, array_like=True, frozen=True):
    name: str
    dtype: str
    shape: Shape
    buffer: bool


class DenseArray(Struct, array_like=True, frozen=True):
    dtype: str
    shape: Shape


class ManifestEntry(Struct, array_like=True, frozen=True):
    """One tensor of the manifest, in some form that takes one or more dense parts."""

    index: Count
    form: str
    parts: Annotated[tuple[DenseArray, ...], Meta(max_length=8)]


class SegmentName(Struct, array_like=True, frozen=True):
    process: Count
    descriptor: Count
    secret: bytes


class Payload(Struct, omit_defaults=True):
    """The bucket that comes with a message: in its second frame, in chunks that follow, or in shared memory."""

    entries: Annotated[list[ManifestEntry], Meta(max_length=2 * limits.TENSORS)]
    size: Count
    transfer: Count | None = None
    segment: SegmentName | None = None
    elements: Elements = "b1"
    packed: bool = False
    """Of the second frame."""
    released: Transfers = ()
    """As in Release, to save that message."""


class Summing(Struct, array_like=True, frozen=True):
    """Asks for a lease's gradients to be summed along a chain."""

    id: Count
    chain: Count
    layout: list[list[Count]]
    """The tensors in each bucket. Any other gradient goes straight to the server."""


class Endpoint(Struct, array_like=True, frozen=True):
    host: Annotated[str, Meta(max_length=64)]
    port: Annotated[int, Meta(ge=1, le=65535)]


class Source(Struct, frozen=True):
    """What a loop runs over, as far as two machines can compare it."""

    kind: str
    length: Count | None = None
    subset: bytes | None = None
    """A digest of which samples a Subset picks."""


class ArraySummary(Struct, array_like=True, frozen=True):
    """Of an array. Two are the same if their figures are within the tolerance of each other."""

    shape: Shape
    figures: Annotated[tuple[float, ...], Meta(max_length=8)]
    tolerance: float
    shown: Annotated[str, Meta(max_length=limits.TEXT_LENGTH)]


Summaries = dict[str, ArraySummary]


class Constants(Struct, frozen=True):
    """The model's tensors that do not travel."""

    tensors: Summaries = {}
    changed: list[str] = []
    """Since `join`."""


PlainValues = dict[str, bool | int | float | str]


class ScriptState(Struct, frozen=True):
    """Of the `state` that was given to `join`."""

    at_epoch_start: PlainValues = {}
    now: PlainValues = {}
    tensors: Summaries = {}


class Script(Struct, frozen=True):
    arguments: Annotated[list[str], Meta(max_length=limits.ARGUMENTS)]
    modules: Annotated[dict[str, bytes], Meta(max_length=limits.MODULES)]
    """For each, four bytes of digest for each line of code."""


class Message(Struct, tag_field="type", tag=str.lower, omit_defaults=True):
    pass


class Carrier(Message, kw_only=True):
    """A message that may come with a bucket."""

    payload: Payload | None = None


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
    segment: SegmentName | None = None
    """If the server can open this, the two can share memory."""
    has_optimizer: bool = False
    python: str | None = None
    """Its minor version, from a worker that has no script and takes the server's code."""
    run: bytes = b""
    """That of the Welcome it had before."""
    device: Annotated[str, Meta(max_length=16)] = "cpu"
    """The kind that a worker with no script computes on."""
    standby: Annotated[bytes, Meta(max_length=16)] = b""
    """As in the Offer of its supervisor."""
    caches: bool = False


class Welcome(Message):
    worker: Count
    seed: Count
    mode: str
    timeout: Seconds
    shares_memory: bool
    clip_norm: float | None = None
    weights: Payload | None = None
    """In hogwild, the parameters that all processes update."""
    run: bytes = b""
    """Random, and the same for as long as this server lives."""


class Refusal(Message):
    reason: str


class Expired(Message):
    """The server has given up on this connection. The worker may join again on a new one."""


class Heartbeat(Message):
    pass


class Credit(Message):
    """The receiver has room for the transfer, and has `received` bytes of it."""

    transfer: Count
    received: Count


class Chunk(Message):
    transfer: Count
    offset: Count
    packed: bool = False
    large: bool = False


class Abort(Message):
    """The rest of this transfer will not come."""

    transfer: Count


class Release(Message):
    """The receiver has let go of these transfers' shared memory, so the sender may write to it again."""

    transfers: Transfers


class Pack(Message):
    """Whether this worker's link is slow enough for packing to pay, and whether it is fast enough for large chunks."""

    on: bool
    large: bool = False


class Weights(Carrier):
    bucket: Count
    chain: Count | None = None
    """Pass it on along this chain."""


class Gradients(Carrier):
    """Part of the answer to a lease."""

    lease: Count
    bucket: Count | None = None
    """Its place in the lease's Summing."""
    sum: Count | None = None
    """Set if it also holds the gradients of every worker further along the chain."""


class Listen(Message):
    """Open a port for another worker, under these keys."""

    secrets: tuple[bytes, bytes]


class Listening(Message):
    endpoint: Endpoint | None


class Link(Message):
    """From the server, the worker's place in a new chain. Between workers, the greeting and its answer."""

    chain: Count
    place: Count
    last: bool = False
    parent: Endpoint | None = None
    """The neighbour on the server's side, unless that is the server."""


class Linked(Message):
    chain: Count


class Unlink(Message):
    """From a worker, the chain has failed. From the server, it has ended."""

    chain: Count
    sum: Count | None = None
    """Push your own part of this sum directly."""


class LoopOpened(Message):
    position: Position
    source: Source
    groups: list[list[Count]]
    """The tensors in each parameter group."""
    frozen: list[Count]
    version: Count
    samples: list[Any] = []
    """The indices of those to summarize in Ready."""
    constants: Constants = Constants()
    state: ScriptState = ScriptState()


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
    samples: Annotated[list[Summaries], Meta(max_length=limits.SAMPLES)] = []
    script: Script | None = None
    """Once on each connection."""


class Action(Struct, tag_field="do", tag=str.lower, omit_defaults=True):
    """One thing that a lease asks for."""


class Load(Action):
    """Make room for a target of `parallel`, or take a new state of one. Its code is the lease's bucket."""

    target: Count
    name: str
    tensors: list[tuple[Count, DenseArray, Shape]]
    """Each with its key and its strides."""
    differentiable: list[tuple[Count, DenseArray]]
    in_main_memory: Keys = ()
    """Those that do not go to the worker's GPU."""


class Sync(Action):
    """Bring tensors up to date. It is carried out whatever becomes of the rest of the lease."""

    weights: WeightList
    arriving: Keys = ()
    """The tensors that those hold, if the next action may start before they are all there. So may the next lease's."""


class Recall(Action):
    """Take these tensors of a target from the disk cache, and put the others there once they have come."""

    target: Count
    digests: list[tuple[Count, bytes]]
    """By key, the SHA-256."""


class Build(Action):
    """Unpickle a target, with its imports, so that its first share need not."""

    target: Count


class Forward(Action):
    """On the arguments in the lease's bucket."""

    target: Count
    keeps: bool = False
    """Keep the activations until Free."""


class Backward(Action):
    """From the outputs' gradients in the lease's bucket. Its own go into a sum, which stays until a lease pushes it."""

    forwards: list[Count]
    """The leases of its Forwards. With none, it only names the sum to push."""
    sum: Count | None = None
    terms: Count = 0
    """The backwards that this sum must hold already. One that fails takes the whole sum with it."""


class RunTurns(Action):
    """Of the script's loop. The lease's bucket is from `indices.pack`."""

    position: Position
    version: Count
    suspect: bool = False
    """Another worker did not finish this share. Wait for Started to be echoed, so that a crash on it is on record."""
    of_a_batch: Literal["share", "whole"] | None = None
    """In `sync`, where the turns of all workers have to add up to one batch."""
    own_statistics: bool = False
    whole_because: str | None = None


class Push(Action):
    """Send the gradients. Those of the same lease leave as soon as a bucket of them is full."""

    codec: str | None = None
    counted: bool = False
    """Whether the worker's previous push counted, so that it keeps what its codec left out of that."""
    summing: Summing | None = None
    layout: list[list[Count]] = []
    """Without `summing`, the tensors of each bucket. Any other gradient goes at the end."""


AnyAction = Load | Sync | Recall | Build | Forward | Backward | RunTurns | Push


class Orders(Carrier):
    """A lease. A worker carries out its leases in order, and gives each one Answer."""

    lease: Count
    actions: Annotated[list[AnyAction], Meta(max_length=16)]
    neighbours: Count = 1
    """How many processes compute on the worker's machine at once."""
    traced: bool = False


class Started(Message):
    lease: Count


class Exchange(Message):
    """From a worker, its share's summaries. From the server, each share's, with none in the receiver's own place.

    With no parts at all, the exchanges of this lease have failed, and nothing that it computes will count.
    """

    lease: Count
    number: Annotated[int, Meta(ge=-(2**31), le=2**31)]
    parts: Annotated[list[bytes], Meta(max_length=limits.WORKERS + 1)]


class Cancel(Message):
    lease: Count


Text = Annotated[str, Meta(max_length=limits.TEXT_LENGTH)]
Terms = Annotated[
    list[tuple[Text, float, Annotated[float, Meta(ge=0, le=1)], bool, bool]], Meta(max_length=limits.TERMS)
]


class TurnTotals(Struct, omit_defaults=True):
    weight: Annotated[float, Meta(ge=0, le=1e30)] = 0.0
    samples: Count = 0
    """How far it got. For a cancelled lease, that still tells its speed."""
    metrics: Metrics = {}
    loading: Seconds = 0.0
    """The part of `busy` spent waiting for data."""
    turns: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    """How many of the lease's turns it took, if the worker's own data ran out before the last."""
    exhausted: bool = False
    """It ran out before the first."""
    first_item: Annotated[bytes, Meta(max_length=16)] | None = None
    """With own_data, a digest of the batch that the worker began this loop with."""
    followed: list[tuple[Count, float, Terms, Text | None]] = []
    """For each turn on a share of a batch: its samples, its weight, its loss's terms, and what mixes its samples."""
    waited: Seconds = 0.0
    """For other shares' summaries."""


class Span(Struct, array_like=True, frozen=True):
    """By the worker's own clock."""

    name: Annotated[str, Meta(max_length=limits.NAME_LENGTH)]
    began: Annotated[float, Meta(ge=-1e12, le=1e12)]
    seconds: Seconds


class Answer(Carrier):
    """Its bucket is what Forward or Backward gave."""

    lease: Count
    busy: Seconds = 0.0
    """Without the waits for weights and for other shares."""
    error: str | None = None
    too_large: bool = False
    """The error is that its share did not fit in memory."""
    handed_back: bool = False
    alone: bool = False
    """It went on without the other shares' summaries, so it must not count."""
    buckets: Annotated[int, Meta(ge=0, le=limits.TRANSFERS)] = 0
    """How many Gradients belong to it, apart from those of its Summing."""
    absent: Keys = ()
    """The tensors of its Summing that it has no gradient for."""
    recalled: Keys = ()
    totals: TurnTotals | None = None
    spans: Annotated[list[Span], Meta(max_length=limits.SPANS)] = []
    """If it was traced. The first lasts from the lease's arrival to this answer."""


class Unload(Message):
    target: Count
    reason: str | None = None
    """Why this worker is set aside, if that is so."""


class Free(Message):
    forwards: list[Count]
    tensors: list[Count] = []
    sums: list[Count] = []


class ScriptWarning(Message):
    """Something in the worker's script that the people at both machines should know of."""

    text: str
    leaves: bool = False
    """The worker is about to leave for this reason, which matters only if no other stays."""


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


class Offer(Message):
    """In place of Hello, again and again, from the supervisor of a worker with no script."""

    standby: Annotated[bytes, Meta(max_length=16)]
    """Random, and the same for as long as it lives."""
    name: str
    takes: bool = False
    """It serves this run, or is getting ready to."""
    doing: Text = ""
    trouble: Text = ""


class Need(Struct, frozen=True):
    name: str
    version: str
    """The server's. Empty for a package that only other systems need."""
    accepts: str = ""
    """The other versions that would serve, as in PEP 440. Empty for any."""
    marker: str = ""
    digest: str = ""
    """Of its files, if it must come from the server and never from an index."""
    wheel: str = ""


class Needs(Message):
    """The answer to an Offer."""

    run: bytes
    protocol: int
    python: str
    ready: bool
    """`packages` are those of all that the script has made parallel so far."""
    packages: list[Need]
    modules: list[str]
    """To import ahead."""
    takers: list[bytes]
    """Of this run, the latest last. A worker that made no offer is empty."""
    wanted: bool
    """False if this worker has joined, and gets no share."""


class Fetch(Message):
    digest: str
    offset: Count


class Fetched(Message):
    """Its second frame is a piece of a wheel."""

    size: Count | None
    """Of all of it, or None while it is being packed."""


AnyMessage = (
    Hello
    | Welcome
    | Refusal
    | Expired
    | Heartbeat
    | Credit
    | Chunk
    | Abort
    | Release
    | Pack
    | Weights
    | Gradients
    | Listen
    | Listening
    | Link
    | Linked
    | Unlink
    | LoopOpened
    | LoopClosed
    | Ready
    | Orders
    | Started
    | Exchange
    | Cancel
    | Unload
    | Free
    | Answer
    | ScriptWarning
    | Goodbye
    | Inquiry
    | Status
    | Probe
    | Offer
    | Needs
    | Fetch
    | Fetched
)
