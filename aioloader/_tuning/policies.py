"""Chunk sizes, hedging and back-off, as functions of numbers."""

import math
from collections.abc import Iterable

from aioloader._stats.meters import percentile

_LARGEST_CHUNK = 256
_STUCK = 100


def chunk_size(seconds_a_sample: float, target: float) -> int:
    return max(1, min(int(target / max(seconds_a_sample, 1e-9)), _LARGEST_CHUNK))


def typical_latency(jobs: list[tuple[float, int]]) -> float:
    """Mean seconds a sample over `(seconds, samples)` pairs, less the slowest 3% of jobs."""
    kept = sorted(jobs)[: len(jobs) - math.ceil(0.03 * len(jobs))] or jobs
    return sum(seconds for seconds, _ in kept) / sum(samples for _, samples in kept)


def hedge_after(latencies: Iterable[float]) -> float:
    """The age at which a fetch is unusually slow. Infinite until there is enough to go on."""
    ordered = sorted(latencies)
    if len(ordered) < 20:
        return math.inf
    return max(percentile(ordered, 0.95) * 1.2, percentile(ordered, 0.5) * 2, 0.005)


def may_hedge(hedges: int, fetches: int, overdue: float = 0.0) -> bool:
    """`overdue` is in multiples of the wait that made the fetch slow.

    A stuck fetch holds up the fetches that would earn its hedge, so it cannot be made to wait.
    """
    return 20 * (hedges + 1) <= fetches or overdue > _STUCK


def backoff(attempt: int, jitter: float) -> float:
    """Seconds before retry number `attempt`, for a `jitter` between 0 and 1."""
    return min(5.0, 0.05 * 2.0 ** min(attempt - 1, 10)) * (0.5 + jitter / 2)
