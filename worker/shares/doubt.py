"""Why a call has to be computed whole."""


class Doubt(Exception):
    """Shares might not give what the whole batch gives. `cause` completes "on the server, because ..."."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}".rstrip()


class Raised(Doubt):
    """A share raised an error. The whole batch may raise it too."""


def side_effect(name: str) -> Doubt:
    return Doubt(f"it changes {name}", "Return the value instead, and store it outside the target.")


def raised(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(". ")
