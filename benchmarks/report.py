"""The table of rates."""

from collections import defaultdict

from .publish import table
from .results import OURS, PEER, Figure, Result, describe
from .rows import BARE, BEST, DATALOADER, POOL, ROWS, SERIAL, THREADS, Row

_HEADER = (
    "workload",
    "aioloader",
    "DataLoader",
    "best other peer",
    "reference",
    "ratio",
    "other ratios",
)


def render(results: dict[str, Result]) -> str:
    rows = [row for row in ROWS if row.name in results]
    notes = defaultdict(list)
    for row in rows:
        result = results[row.name]
        for note in filter(None, (result.environment, *result.notes)):
            notes[note].append(row.name)
    return "\n\n".join(
        [
            table(_HEADER, (_line(row, results[row.name]) for row in rows)),
            "Median samples a second. The ratio is aioloader's rate over the best peer's, "
            "DataLoader included: the median of the rounds, then their range. A bare client "
            "neither orders nor collates. The microseconds are what aioloader adds to the "
            "reference's time for a sample.",
            "\n".join(f"- {', '.join(names)}: {note}." for note, names in notes.items()),
        ]
    )


def _line(row: Row, result: Result) -> list[str]:
    figures = result.figures
    ratio, ratios = result.ratio(BEST), result.ratios(BEST)
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    references = (role for role in (BARE, SERIAL, THREADS, POOL) if role in figures)
    return [
        row.name,
        _cell(figures.get(OURS)),
        _cell(result.best(DATALOADER)),
        _cell(figures[PEER], named=True) if PEER in figures else "",
        "; ".join(_cell(figures[role], named=True) for role in references),
        "" if ratio is None else f"{ratio:.2f}{spread}",
        "<br>".join(_ratio(result, reference) for reference in (*row.references, *result.commits)),
    ]


def _cell(figure: Figure | None, named: bool = False) -> str:
    if figure is None:
        return "not run"
    name = f"{figure.contender} " if named else ""
    setting = f" (`{describe(figure.setting)}`)" if figure.setting else ""
    return f"{name}{figure.rate:,.0f}{setting}"


def _ratio(result: Result, reference: str) -> str:
    ratio = result.ratio(reference)
    if ratio is None:
        return f"{reference}: not run"
    if reference not in (SERIAL, POOL):
        return f"{ratio:.2f} of {reference}"
    theirs = 1e6 / result.figures[reference].rate
    return f"{ratio:.2f} of {reference} ({theirs / ratio - theirs:+,.0f} on {theirs:,.0f} µs)"
