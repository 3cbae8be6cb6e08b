"""How many workers are worth what each costs before its first sample."""

import math
from typing import NamedTuple

from aioloader._workers.demands import Setup


class Allowance(NamedTuple):
    cores: int
    descriptors: int
    """Those that workers may hold."""
    bytes: int


def affordable(setup: Setup, allowance: Allowance, workers: int, busy: float) -> float:
    """`workers` have been `busy` for so many seconds in all, their set-up included.

    No more time goes into setting up than into samples.
    """
    most = math.inf
    if setup.seconds:
        most = 2 + max(0.0, busy / setup.seconds - workers)
    if setup.size:
        most = min(most, max(allowance.cores, allowance.bytes / setup.size))
    if setup.descriptors > 0:
        most = min(most, max(2, allowance.descriptors / setup.descriptors))
    return most
