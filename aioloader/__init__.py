"""A drop-in PyTorch DataLoader that uses an event loop and threads, and no processes."""

from aioloader._check import CheckReport, check
from aioloader._isolation.rng_context import rng
from aioloader._loader import AioLoader
from aioloader._stats.report import Stats

__all__ = ["AioLoader", "CheckReport", "Stats", "check", "rng"]
