"""How many workers are worth what each costs before its first sample."""

import math
from typing import NamedTuple

from aioloader._workers.observation.observer import Setup


class Means(NamedTuple):
    cores: int
    descriptors: int
    """Those that workers may hold."""
    bytes: int


def affordable(setup: Setup, means: Means, workers: int, busy: float) -> float:
    """`workers` have been `busy` for so many seconds in all, their set-up included.

    No more time goes into setting up than into samples.
    """
    most = math.inf
    if setup.seconds:
        most = 2 + max(0.0, busy / setup.seconds - workers)
    if setup.size:
        most = min(most, max(means.cores, means.bytes / setup.size))
    if setup.descriptors > 0:
        most = min(most, max(2, means.descriptors / setup.descriptors))
    return most
