"""Turns results into Markdown. A row whose figures have not been measured is left out, and so is an empty table."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.results import Figures, Results, ms

Row = Sequence[str]


class Reader:
    """Gives out figures, and remembers which, so that a table can say where its own came from."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._cases: dict[str, None] = {}
        self._origins: dict[tuple[str, str], None] = {}

    def __call__(self, case: str, contender: str) -> Figures | None:
        if figures := self._results.get(case, {}).get(contender):
            self._cases[case] = self._origins[figures["machine"], figures["commit"]] = None
        return figures

    def contenders(self, case: str) -> Mapping[str, Figures]:
        return self._results.get(case, {})

    def source(self) -> str:
        commits: dict[str, list[str]] = {}
        for machine, commit in self._origins:
            commits.setdefault(machine, []).append(commit)
        origins = "; ".join(f"{machine}, at {' and '.join(each)}" for machine, each in commits.items())
        return f"<sub>Cases {', '.join(f'`{case}`' for case in self._cases)}. {origins}.</sub>"


def table(headings: Row, rows: Iterable[Row]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(headings) + " |", "|" + "---|" * len(headings), *lines]) if lines else ""


def duration(milliseconds: float) -> str:
    return f"{milliseconds:,.{1 if milliseconds < 100 else 0}f} ms"


def time(figures: Figures | None) -> str:
    """The median, and how far from it the furthest of the three was."""
    if not figures:
        return ""
    spread = max(abs(each / ms(figures) - 1) for each in figures["ms"])
    return duration(ms(figures)) + (f" ±{spread:.0%}" if spread >= 0.005 else "")


def ratio(ours: Figures | None, peer: Figures | None) -> str:
    return f"{ms(ours) / ms(peer):.2f}" if ours and peer else ""


def size(count: float) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.3g} {name}"
