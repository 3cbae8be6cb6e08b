"""A drop-in PyTorch DataLoader that uses an event loop and threads, and no processes."""

from aioloader._batching.by_budget import Budget
from aioloader._check import CheckReport, check
from aioloader._loader import AioLoader
from aioloader._mix import Mix
from aioloader._patch.switch import patch
from aioloader._rng.contexts import rng
from aioloader._stages.chain import Stage
from aioloader._stages.pack import Pack
from aioloader._stages.shuffle import Shuffle
from aioloader._stats.report import Stats

__version__ = "0.1.0"
__all__ = [
    "AioLoader",
    "Budget",
    "CheckReport",
    "Mix",
    "Pack",
    "Shuffle",
    "Stage",
    "Stats",
    "check",
    "patch",
    "rng",
]

for _public in (Budget, Mix, Pack, Shuffle, Stage):
    _public.__module__ = __name__  # pickled loaders name these, and must outlive a file's move
