"""Keeps secrets out of the run's record and off its page."""

import os
import re
from collections.abc import Iterable, Sequence

HIDDEN = "(hidden)"

_SECRET_NAME = re.compile(r"(token|secret|password|passwd|passphrase|credentials?|(api|\b)key|\bauth|\btrust|\bpass)$")
_SECRET_VALUE = re.compile(
    r"(?<=://)[^/\s@]+(?=@)"  # A URL's user and password.
    r"|\b(?:hf_|sk-|ghp_|github_pat_)[\w-]{20,}"
)
_ASSIGNMENT = re.compile(r"""([\w.-]{1,100})["']?(?:=|:\s*(?=["']))["']?([^\s&"',]+)""")
_DISTINCT = 8
"""A shorter secret may well be part of an ordinary word."""


def names_a_secret(name: str) -> bool:
    """By its last word, so that --hf-token does and --max-tokens or --key-dim does not."""
    return bool(_SECRET_NAME.search(re.sub(r"[_.-]|(?<=[a-z])(?=[A-Z])", " ", name).lower()))


class Redactor:
    def __init__(self, secrets: Iterable[str], commands: Iterable[Sequence[str]]) -> None:
        """Besides `secrets` it hides, wherever they turn up, those in `commands` and in the environment."""
        found = [value for name, value in os.environ.items() if names_a_secret(name)]
        found += [command[place] for command in commands for place in _secret_places(command)]
        words = [word.partition("=") for command in commands for word in command]
        found += [value for name, _, value in words if names_a_secret(name)]
        known = {*filter(None, secrets), *(value for value in found if len(value) >= _DISTINCT)}
        self._known = [
            re.compile(re.escape(secret) if len(secret) >= _DISTINCT else rf"(?<!\w){re.escape(secret)}(?!\w)")
            for secret in sorted(known, key=len, reverse=True)
        ]

    def text(self, text: str) -> str:
        for pattern in (*self._known, _SECRET_VALUE):
            text = pattern.sub(HIDDEN, text)
        return _hide_assigned(text)

    def command(self, words: Sequence[str]) -> list[str]:
        hidden = _secret_places(words)
        # Bytes that were no text on the command line cannot be written as JSON.
        words = [word.encode(errors="replace").decode() for word in words]
        return [HIDDEN if place in hidden else self._word(word) for place, word in enumerate(words)]

    def _word(self, word: str) -> str:
        name, equals, _ = word.partition("=")
        return f"{self.text(name)}={HIDDEN}" if equals and names_a_secret(name) else self.text(word)


def _hide_assigned(text: str) -> str:
    """As in a URL's query, or in JSON."""

    def hide(match: re.Match[str]) -> str:
        return match[0].removesuffix(match[2]) + (HIDDEN if names_a_secret(match[1]) else _hide_assigned(match[2]))

    return _ASSIGNMENT.sub(hide, text) if text.count("=") < 200 else HIDDEN


def _secret_places(words: Sequence[str]) -> set[int]:
    flags = (place for place, word in enumerate(words[:-1]) if word.startswith("-") and "=" not in word)
    return {place + 1 for place in flags if names_a_secret(words[place]) and not words[place + 1].startswith("--")}
