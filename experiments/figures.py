"""Where the figures of the docs go."""

from pathlib import Path

from matplotlib.figure import Figure

FOLDER = Path(__file__).parent.parent / "docs" / "figures"


def panels(count):
    """A figure, and its `count` axes side by side."""
    figure = Figure(figsize=(1 + 4.4 * count, 3.6), layout="constrained")
    axes = figure.subplots(1, count, squeeze=False)[0]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save(figure, name):
    FOLDER.mkdir(exist_ok=True)
    figure.savefig(FOLDER / f"{name}.png", dpi=110)
    print(f"Wrote docs/figures/{name}.png")
