"""What a peer may ask of us. Each limit is well above real use, and bounds the memory that a message can cost."""

HEADER_BYTES = 4 << 20
"""Holds the manifest of a model with the most tensors allowed, or the indices of a very long lease."""

NESTING = 12
"""The deepest real header, a lease's learning rates, has seven levels."""

CONTAINERS = 200_000
"""Lists and maps in one header. An empty one takes a byte on the wire and seventy in memory."""

LIST_ITEMS = 500_000

TENSORS = 20_000
"""Parameters and buffers in a model. A 400-billion-parameter transformer has about 1,100."""

DIMENSIONS = 16

METRICS = 64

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


TRANSFERS = 1024
"""Buckets under way at once on a connection. A push has about a hundred at most."""

CALL_BYTES = 32 << 30
"""One bucket under `parallel`, where the model's size says nothing of its outputs'. Memory is taken as bytes come."""


def bucket_bytes(model_bytes: int) -> int:
    """The most that one transfer may declare. Sparse tensors carry indices, so they can outgrow dense ones."""
    return 8 * model_bytes + (1 << 20)
