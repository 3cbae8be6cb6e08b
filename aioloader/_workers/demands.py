"""What observing a function tells the queue that runs it."""

from typing import NamedTuple


class Setup(NamedTuple):
    """What a worker's first call costs beyond the others."""

    seconds: float = 0.0
    size: float = 0.0
    descriptors: int = 0


class Demands(NamedTuple):
    alone: bool = False
    """For now, one job runs at a time."""
    one_worker: bool = False
    """The next call goes on from the state that the last one left."""
    in_order: bool = False
    """Samples must reach it in their order."""
    on_demand: bool = False
    """Jobs start only while the consumer waits."""
    serial: bool = False
    """One job runs at a time, and the consumer is not released while it does."""
