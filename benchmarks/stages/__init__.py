"""What `transform=[...]` and `budget=` deliver, and what they cost.

A machine's speed drifts by more than the differences measured here, so the two sides take turns in
short rounds, each in a fresh process, and are compared within a round.
"""

import statistics
import sys
from collections.abc import Callable, Mapping

from ..isolate import in_child

ROUNDS = 7

Run = Callable[[], float]
"""One measurement. It is called in a child process."""


def pairs(first: Run, second: Run, rounds: int = ROUNDS) -> list[tuple[float, float]]:
    """Each round's two figures. The sides take turns to go first."""
    figures = []
    for turn in range(rounds):
        order = -1 if turn % 2 else 1
        one, other = [in_child(run) for run in (first, second)[::order]][::order]
        figures.append((one, other))
    return figures


def fastest(runs: Mapping[str, Run]) -> str:
    """The name of the best rate. All run once, and the two best once more."""

    def rate(name: str) -> float:
        value = in_child(runs[name])
        print(f"sweep {value:>11,.0f}/s  {name}", file=sys.stderr)
        return value

    rates = {name: rate(name) for name in runs}
    leaders = sorted(rates, key=rates.__getitem__)[-2:]
    return max(leaders, key=lambda name: rates[name] + rate(name))


def versus(ours: Run, theirs: Run, unit: str) -> str:
    return compared(pairs(ours, theirs), unit)


def compared(rates: list[tuple[float, float]], unit: str) -> str:
    """Each side's median rate, then the median and the range of the rounds' ratios."""
    one, other = map(statistics.median, zip(*rates, strict=True))
    ratios = [a / b for a, b in rates]
    return (
        f"{one:,.0f} and {other:,.0f} {unit} a second; ratio {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )
