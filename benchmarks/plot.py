"""The plot of test accuracy against wall-clock time."""

from collections.abc import Mapping, Sequence
from pathlib import Path


def plot_accuracy(curves: Mapping[str, Sequence[tuple[float, float]]], path: Path) -> None:
    # Imported here, so that the cases run without matplotlib.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        width = 2.8 if label.startswith("paramserver") else 1.3
        axes.plot(*zip(*curve, strict=True), label=label, linewidth=width, marker="o", markevery=[-1])
    axes.set(title="The MLP, on 2 machines and 100 Mbit", xlabel="Seconds of training", ylabel="Test accuracy, %")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path)
