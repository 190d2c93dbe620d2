"""Brings a checkpoint of an earlier format to today's, in memory."""

from typing import Any

import torch

from paramserver.checkpoint import samplers


def migrated(contents: dict[str, Any]) -> dict[str, Any]:
    return _from_format_1(contents) if contents["format"] == 1 else contents


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    if loop := old["loop"]:
        order = {"file": None, "batch_ends": loop["batch_ends"], "keys": None, "packed_keys": loop["keys"]}
        kept = {key: loop[key] for key in ("source", "size", "remaining")}
        loop = kept | {"steps": loop["beats"], "order": order, "arguments": {}, "left": False}
        loop["done"] = not loop["remaining"]
    return old | {
        "format": 2,
        "loop": loop,
        "random": old["random"] | {"mps": None},
        "variables": None,
        "settings": None,
        "passed": {},
        "epochs": {},
    }


def apply_generators(saved: dict[str, Any], seen: list[torch.Generator], key: str, loader: Any) -> None:
    """Format 1 knew a loader's generators by the loop that used them, so each is restored as a loop first uses it.

    One that the script seeds afresh each epoch has another seed, and is already as it should be.
    """
    found = (getattr(holder, "generator", None) for holder in samplers.holders(loader))
    for slot, generator in enumerate(dict.fromkeys(each for each in found if isinstance(each, torch.Generator))):
        if generator in seen:
            continue
        seen.append(generator)
        # A later stage may go on with the generator of an earlier one, whose loops are skipped.
        for seed, state in [saved[f"{key} {slot}"]] if f"{key} {slot}" in saved else list(saved.values()):
            if seed == generator.initial_seed():
                generator.set_state(state.clone())
                for used in [name for name, (_, other) in saved.items() if torch.equal(other, state)]:
                    del saved[used]
                break
