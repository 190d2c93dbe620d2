"""The script, its own modules and its arguments, as far as two machines can compare them."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from paramserver.protocol import limits
from paramserver.protocol.messages import Script
from paramserver.protocol.text import printable
from paramserver.shares.packages import is_own

_MAIN = "__main__"
_LINE_BYTES = 4
_MOST_LINES = 200_000
_MOST_NAMED = 3
_RANK = re.compile(r"--local[-_]rank=\d+")
_SECRET = re.compile(r"^(-*[\w.-]*(?:key|token|secret|passw(?:or)?d|passphrase|credentials?|auth))(=|$)", re.IGNORECASE)


class ScriptFiles:
    """Read at `join`, since the files may be edited while the run goes on."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._names: dict[str, str] = {}
        self._lines: dict[str, list[tuple[int, str]]] = {}
        room = _MOST_LINES
        for module, path in _files(argv[0]):
            with contextlib.suppress(OSError):
                lines = enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1)
                code = [(number, line.rstrip()) for number, line in lines if line.strip()[:1] not in ("", "#")]
                if len(code) <= room and len(self._lines) < limits.MODULES:
                    self._names[module], self._lines[module], room = path.name, code, room - len(code)
        digests = {
            module: b"".join(xxhash.xxh32_digest(line.encode()) for _, line in lines)
            for module, lines in self._lines.items()
        }
        self.script = Script(list(_shown(argv[1:]))[: limits.ARGUMENTS], digests)

    def difference(self, theirs: Script) -> str | None:
        """From the server's side. A module that only one machine has imported is no difference."""
        ours, found = self.script, []
        if sorted(_options(ours.arguments)) != sorted(_options(theirs.arguments)):
            there, here = (
                printable(" ".join(each for each in _options(one) if each not in _options(other)), 200) or "none"
                for one, other in ((theirs.arguments, ours.arguments), (ours.arguments, theirs.arguments))
            )
            found.append(f"the arguments that differ are {there} on the worker and {here} on the server")
        changed = [name for name, lines in ours.modules.items() if theirs.modules.get(name, lines) != lines]
        found += [self._first_change(name, theirs.modules[name]) for name in changed[:_MOST_NAMED]]
        if changed[_MOST_NAMED:]:
            found.append(f"{len(changed) - _MOST_NAMED} more files differ")
        return "; ".join(found) or None

    def _first_change(self, module: str, theirs: bytes) -> str:
        ours, lines = self.script.modules[module], self._lines[module]
        if not lines:
            return f"{self._names[module]} is empty only on the server"
        first = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
        number, text = lines[
            min((min(len(ours), len(theirs)) if first is None else first) // _LINE_BYTES, len(lines) - 1)
        ]
        return f"{self._names[module]} differs from line {number} of the server's copy: {printable(text, 80)}"


def _files(script: str) -> Iterator[tuple[str, Path]]:
    yield _MAIN, Path(script)
    packages = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names
    own = set(filter(is_own, packages - {_MAIN, "__mp_main__"}))
    for name in sorted(name for name in list(sys.modules) if name.partition(".")[0] in own):
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py"):
            yield name, Path(file)


def _shown(arguments: Sequence[str]) -> Iterator[str]:
    """Without what a launcher gives each rank, and without secrets, which would end up in the log."""
    hide = False
    for argument in arguments:
        secret = _SECRET.match(argument)
        if hide and not argument.startswith("--"):
            yield "..."
        elif secret and secret[2]:
            yield f"{secret[1]}=..."
        elif not _RANK.fullmatch(argument):
            yield argument.encode(errors="replace").decode()[: limits.TEXT_LENGTH]
        hide = bool(secret and not secret[2] and argument.startswith("-"))


def _options(arguments: Sequence[str]) -> list[str]:
    """Each option with its values, so that their order and `=` make no difference."""
    options: list[str] = []
    for argument in arguments:
        if re.match(r"--?[A-Za-z]", argument) or not options:
            options.append(argument.replace("=", " ", 1) if argument.startswith("--") else argument)
        else:
            options[-1] += f" {argument}"
    return options


def current_line() -> str:
    """The innermost line of the script's own code that is running."""
    frame = sys._getframe()
    while frame.f_back and not is_own(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
