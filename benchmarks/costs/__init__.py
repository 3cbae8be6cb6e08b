"""Start-up, memory and what each feature costs.

To add a row, write a generator that takes the fixtures and yields `Line`s, and list it in
`__main__.ROWS`. `compare` does the usual with-and-without measurement.
"""

import statistics
from collections.abc import Callable, Sequence


def compare(runs: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """The median of each run over interleaved rounds, in alternating order."""
    values: list[list[float]] = [[] for _ in runs]
    for turn in range(rounds):
        for index in range(len(runs))[:: -1 if turn % 2 else 1]:
            values[index].append(runs[index]())
    return [statistics.median(series) for series in values]
