"""Writes the results into the docs and the README: python -m benchmarks.pages"""

import re
from collections.abc import Callable
from pathlib import Path

from benchmarks import results, scaling, sections
from benchmarks.plot import plot_accuracy
from benchmarks.results import ROOT, Results
from benchmarks.tables import Reader

Section = Callable[[Reader], str]

PAGES: dict[str, dict[str, list[Section]]] = {
    "README.md": {"headline": [sections.headline]},
    "docs/benchmarks.md": {
        "all": [
            sections.ordinary,
            sections.standing,
            sections.batch_norm,
            sections.swinging,
            sections.exact,
            sections.awkward,
            sections.memory,
            sections.lossy,
            sections.lossy_finetune,
            sections.own_cost,
            sections.faults,
            sections.accuracy,
            sections.watching,
            sections.show,
        ],
        "scaling": [
            scaling.server,
            scaling.prediction,
            scaling.memory,
            scaling.many_samples,
            scaling.sparse,
            scaling.core,
            scaling.soak,
        ],
    },
}
PLOT = ROOT / "docs" / sections.PLOT


def render(page: str, measured: Results) -> str:
    """The page, with each marked block written afresh."""
    text = (ROOT / page).read_text()
    for block, generators in PAGES[page].items():
        parts = []
        for generate in generators:
            if part := generate(read := Reader(measured)):
                parts += [part] if page == "README.md" else [part, read.source()]
        start, end = f"<!-- {block}: written by python -m benchmarks.pages -->", f"<!-- end of {block} -->"
        if not (found := re.search(f"{re.escape(start)}.*?{re.escape(end)}", text, re.DOTALL)):
            raise ValueError(f"{page} has lost the lines {start} and {end}. Put them back.")
        text = text[: found.start()] + "\n\n".join([start, *parts, end]) + text[found.end() :]
    return text


def write_text(measured: Results) -> None:
    for page in PAGES:
        (ROOT / page).write_text(render(page, measured))


def write_plot(measured: Results, path: Path = PLOT) -> None:
    if runs := sections.lossy_runs(Reader(measured), every_hook=False):
        plot_accuracy({label.replace("`", ""): run["curve"] for label, run in runs.items()}, path)
    else:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    write_text(results.load())
    write_plot(results.load())
