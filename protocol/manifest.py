"""Compares what two machines hold, and names the first difference."""

from collections.abc import Sequence

from paramserver.protocol.messages import Source, TensorSpec


def model_difference(ours: Sequence[TensorSpec], theirs: Sequence[TensorSpec], there: str, here: str) -> str | None:
    """`there` and `here` say where each model is, as in "on the server"."""
    our_specs, their_specs = ({spec.name: spec for spec in specs} for specs in (ours, theirs))
    for name in sorted(our_specs.keys() | their_specs.keys()):
        our, their = our_specs.get(name), their_specs.get(name)
        if our is None:
            return f"{name} exists {there} but not {here}"
        if their is None:
            return f"{name} exists {here} but not {there}"
        if our.shape != their.shape:
            return f"{name} is {their.shape} {there} and {our.shape} {here}"
        if our.dtype != their.dtype:
            return f"{name} is {their.dtype} {there} and {our.dtype} {here}"
        if our.buffer != their.buffer:
            buffer, parameter = (here, there) if our.buffer else (there, here)
            return f"{name} is a buffer {buffer} and a parameter {parameter}"
    return None if list(ours) == list(theirs) else f"the tensors are listed in another order {there}"


def source_difference(ours: Source, theirs: Source, there: str, here: str) -> str | None:
    kinds = {"batches": "a DataLoader", "items": "a sequence", "steps": "run.steps", "own": "own_data"}
    if ours.kind != theirs.kind:
        return f"the loop is over {kinds.get(theirs.kind, 'something else')} {there} and {kinds[ours.kind]} {here}"
    if ours.length != theirs.length:
        return f"the dataset's length is {theirs.length} {there} and {ours.length} {here}"
    if ours.subset != theirs.subset:
        return f"the dataset is one Subset {there} and another {here} (give random_split a generator with a fixed seed)"
    return None
