"""The bar chart of aioloader's ratio to the best peer."""

from collections.abc import Iterator
from pathlib import Path

from .results import Result
from .rows import BEST, POOL, ROWS, SERIAL, THREADS

_COLOUR = "#2a78b5"


def draw(results: dict[str, Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = list(_bars(results))
    values = [1, *(ratio for _, ratio in bars if ratio)]
    low, high = min(values) / 1.3, max(values) * 1.4
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "aioloader", "font.size": 9}):
        figure = Figure(figsize=(7.5, 0.8 + 0.25 * len(bars)), layout="constrained")
        axes = figure.subplots()
        for y, (_, ratio) in enumerate(bars):
            if ratio is None:
                axes.text(1.04, y, "not run", va="center")
                continue
            axes.barh(y, ratio - 1, left=1, height=0.65, color=_COLOUR)
            axes.text(1.04 * max(1, ratio), y, f"{ratio:.2f}", va="center")
        axes.axvline(1, color="grey", linewidth=0.6)
        axes.set_xscale("log")
        ticks = [t for t in (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100) if low <= t <= high]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.set_yticks(range(len(bars)), [label for label, _ in bars])
        axes.set(xlim=(low, high), ylim=(len(bars) - 0.4, -0.6))
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.suptitle("Untuned aioloader's rate over the best tuned peer's")
        figure.savefig(path, metadata={"Date": None})


def _bars(results: dict[str, Result]) -> Iterator[tuple[str, float | None]]:
    """Label and ratio. A row with a reference gets a second bar. Patched rows are left out."""
    for row in (row for row in ROWS if "patched" not in row.options):
        result = results.get(row.name, Result())
        yield row.name, result.ratio(BEST)
        for reference in row.references:
            if reference in (SERIAL, THREADS, POOL):
                yield f"{row.name}, over {reference}", result.ratio(reference)
