"""Why a call has to be computed whole."""

from collections.abc import Sequence

from torch import Tensor

from paramserver.protocol import limits


class Feasible(str):
    """A remedy that takes no change to the target's code, so that it also serves where that is a library's."""


ACCUMULATE = Feasible("Accumulate gradients over several batches, so that the machines can take whole calls in turn.")


class Doubt(Exception):
    """Shares might not give what the whole batch gives. `cause` completes "on the server, because ..."."""

    def __init__(self, cause: str, remedy: str = "", output: tuple[object, ...] = ()) -> None:
        """`output` has the keys that lead to an output, if nothing else is in doubt."""
        super().__init__(cause, remedy)
        self.cause, self.remedy, self.output = cause, remedy, output

    def bare(self) -> "Doubt":
        """Without its traceback, which holds the shares' activations."""
        kind = next(
            (kind for kind in (TooSmall, Unready, NotFinite, Raised, Elsewhere) if isinstance(self, kind)), Doubt
        )
        return kind(self.cause, self.remedy)

    def told(self, *, of_a_library: bool, trains: bool) -> str:
        """With a remedy that the user can carry out."""
        theirs = of_a_library and not isinstance(self.remedy, Feasible) and not isinstance(self, Unready)
        remedy = ACCUMULATE if theirs else self.remedy
        sentences = (
            f"{self.cause}.",
            "That is the library's own code." * theirs,
            remedy * (trains or remedy != ACCUMULATE),
        )
        return " ".join(filter(None, sentences))

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}".rstrip()


class New(Doubt):
    """The checks so far do not cover this call."""


class Mismatch(Doubt):
    """The check has shown that shares do not give what the whole batch gives."""


class Unready(Doubt):
    """Nothing is wrong, so it is neither a warning nor an error under `strict`."""


class TooSmall(Unready):
    """The batch is."""


class SetUp(Doubt):
    """It changes what is no data, such as its hooks. That is seldom done more than once."""


class NotFinite(Doubt):
    pass


class Elsewhere(Doubt):
    """It is about how the script makes the call, and says nothing of the target or its parts."""


class Raised(Doubt):
    """A share raised an error. The whole batch may raise it too."""


def side_effect(name: str) -> Doubt:
    return Doubt(f"it changes {name}", "Return the value instead, and store it outside the target.")


def refuse_past_limits(what: str, tensors: Sequence[Tensor]) -> None:
    if len(tensors) > limits.TENSORS:
        cause = f"there are {len(tensors):,} tensors in {what}, and at most {limits.TENSORS:,} can be sent"
        raise Doubt(cause, "Stack them into fewer.")
    if (most := max(map(Tensor.dim, tensors), default=0)) > limits.DIMENSIONS:
        cause = f"a tensor in {what} has {most} dimensions, and at most {limits.DIMENSIONS} can be sent"
        raise Doubt(cause, "Flatten some of them.")


def raised(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(". ")
