"""Which of a script's changes to a target, between a call and its backward, the target's code could notice there."""

import functools
import types
from collections.abc import Container
from typing import Any

from torch.utils.hooks import RemovableHandle

from paramserver.protocol.tensors import internals
from paramserver.shares.object_snapshot import Difference
from paramserver.shares.reachable import PLAIN, State


def could_show(difference: Difference, state: State, only_in_forward: Container[int]) -> bool:
    """`only_in_forward` has the ids of tensors that forward uses, and that no checkpoint or autograd Function does."""
    for module in state.modules:
        if any(difference.holder is table for table in internals.forward_hook_tables(module)):
            own = list(module.parameters(recurse=False))
            return not (own and all(id(each) in only_in_forward for each in own))
    return not _does_the_same(difference.old, difference.new)


def _does_the_same(old: Any, new: Any) -> bool:
    """Switching an option off and on again makes new objects of the old parts."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) in PLAIN:
        return bool(old == new)
    if type(old) in (list, tuple):
        return len(old) == len(new) and all(map(_does_the_same, old, new))
    if type(old) is functools.partial:
        parts = ([each.func, each.args, list(each.keywords.items())] for each in (old, new))
        return _does_the_same(*parts)
    if type(old) is types.MethodType:
        return bool(old == new)
    # All that a handle can do is to change the target, which backward may not.
    return type(old) is RemovableHandle
