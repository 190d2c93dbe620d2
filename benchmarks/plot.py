"""The plot of test accuracy against wall-clock time."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import Point


@dataclass(frozen=True)
class Line:
    label: str
    curve: list[Point]
    ours: bool
    projected: bool


def plot_accuracy(lines: list[Line], title: str, path: Path) -> None:
    # Imported here, so that the other cases run without matplotlib.
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(8, 4.8), dpi=130, layout="constrained")
    axes = figure.subplots()
    for line in lines:
        axes.plot(
            [point.seconds for point in line.curve],
            [point.score for point in line.curve],
            label=line.label + (" (projected)" if line.projected else ""),
            linestyle="--" if line.projected else "-",
            linewidth=2.8 if line.ours else 1.3,
            marker="o",
            markevery=[-1],
            zorder=3 if line.ours else 2,
        )
    axes.set(title=title, xscale="log", xlabel="Seconds of training (log scale)", ylabel="Test accuracy, %")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8.5)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
