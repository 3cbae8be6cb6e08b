"""The bar chart of aioloader's ratio to the best peer."""

from collections.abc import Iterator
from pathlib import Path

from .results import Result
from .rows import BEST, ROWS

_MET, _MISSED, _NO_TARGET = "#2a78b5", "#e08a2e", "#a9b0b7"


def draw(results: dict[str, Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    bars = list(_bars(results))
    values = [1, *(value for _, *pair in bars for value in pair if value)]
    low, high = min(values) / 1.3, max(values) * 1.4
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "aioloader", "font.size": 9}):
        figure = Figure(figsize=(7.5, 1.1 + 0.25 * len(bars)), layout="constrained")
        axes = figure.subplots()
        for y, (_, ratio, target) in enumerate(bars):
            if ratio is None:
                axes.text(1.05 * max(1, target or 1), y, "not run", va="center")
                continue
            colour = _NO_TARGET if target is None else _MET if ratio >= target else _MISSED
            axes.barh(y, ratio - 1, left=1, height=0.65, color=colour)
            axes.text(1.04 * max(1, ratio, target or 1), y, f"{ratio:.2f}", va="center")
        targets = [target or float("nan") for *_, target in bars]
        marks = axes.scatter(targets, range(len(bars)), 130, "black", "|", zorder=3, label="target")
        axes.axvline(1, color="grey", linewidth=0.6)
        axes.set_xscale("log")
        ticks = [t for t in (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100) if low <= t <= high]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.set_yticks(range(len(bars)), [label for label, *_ in bars])
        axes.set(xlim=(low, high), ylim=(len(bars) - 0.4, -0.6))
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.suptitle("Untuned aioloader's rate over the best tuned peer's")
        keys = {"met": _MET, "missed": _MISSED, "no target": _NO_TARGET}
        handles = [marks, *(Patch(color=colour, label=key) for key, colour in keys.items())]
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, metadata={"Date": None})


def _bars(results: dict[str, Result]) -> Iterator[tuple[str, float | None, float | None]]:
    """Label, ratio and target. A row whose target is not set by the best peer gets a second bar."""
    for row in ROWS:
        result = results.get(row.name, Result())
        yield row.name, result.ratio(BEST), row.targets.get(BEST)
        if BEST not in row.targets:
            for reference, least in row.targets.items():
                yield f"{row.name}, over {reference}", result.ratio(reference), least
