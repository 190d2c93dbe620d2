"""What a peer may ask of us. Each limit is well above real use, and bounds the memory that a message can cost."""

from collections.abc import Iterable, Sized

HEADER_BYTES = 4 << 20
"""Holds the manifest of a model with the most tensors allowed."""

EXCHANGE_BYTES = 3 << 20
"""Of all shares' summaries in one exchange, which travel in a header."""

CONTAINERS = 200_000
"""Lists and maps in one header. An empty one takes a byte on the wire and seventy in memory."""

LIST_ITEMS = 500_000
"""In one list or map. No less than CONTAINERS, since a header of fewer bytes than that is not counted."""

TENSORS = 20_000
"""Parameters and buffers in a model. A 400-billion-parameter transformer has about 1,100."""

DIMENSIONS = 64
"""As many as torch's own operations take."""

METRICS = 64
"""In one step."""

METRIC_NAMES = 1000
"""In one loop."""

TERMS = 256
"""Reductions over the batch in one turn's loss."""

NAME_LENGTH = 64

TEXT_LENGTH = 2000
"""An error's text is cut to this."""

WORKERS = 1024

SAMPLES = 8
"""That two machines compare for a loop."""

CONSTANTS = 500
"""A model's tensors that do not travel, and are compared."""

MODULES, ARGUMENTS = 1000, 200
"""Of a script, that are compared."""

LOOKAHEAD = 32
"""Shares that a worker may learn of in advance."""

SPANS = 1000
"""That one answer gives the trace."""

TRANSFERS = 1024
"""Buckets under way at once on a connection. A push has about a hundred at most."""

CALL_BYTES = 32 << 30
"""A call's tensors or a lease's indices, of which the model's size says nothing. Memory is taken as bytes come."""


def bucket_bytes(model_bytes: int) -> int:
    """The most that one transfer may declare. Sparse tensors carry indices, so they can outgrow dense ones."""
    return 8 * model_bytes + (1 << 20)


def too_many_metrics(known: set[str], names: Iterable[str]) -> str | None:
    """Add these to the names of a loop's loss and metrics, and say so if that is past the limit."""
    for name in names:
        if name not in known and len(known) > METRIC_NAMES:
            return (
                f"The metric {name!r} is one too many: a loop takes {METRIC_NAMES:,} names. Give run.step() the same "
                "names in each turn, and put what varies into their values."
            )
        known.add(name)
    return None


def too_many_dimensions(name: str, shape: Sized) -> str | None:
    if len(shape) <= DIMENSIONS:
        return None
    return f"{name} has {len(shape)} dimensions, and at most {DIMENSIONS} can be sent. Flatten some of them."
