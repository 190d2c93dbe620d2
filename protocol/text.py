"""Makes a peer's words safe to show."""

from paramserver.protocol import limits


def printable(text: str, limit: int = limits.TEXT_LENGTH) -> str:
    """One line of at most `limit` characters, with control characters spelled out so that a terminal obeys none."""
    line = " ".join(text[: 4 * limit].split())
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."
