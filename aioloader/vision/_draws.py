"""The numbers that torchvision would draw from torch, without a tensor where a loader allows it.

Each torch call releases the GIL, and getting it back costs more than the draw.
"""

from ctypes import c_float, c_int64

import torch

from aioloader._rng.contexts import RNG_CONTEXT
from aioloader._rng.single_draws import begin, write_integer, write_uniform


def uniform(low: float, high: float) -> float:
    context, cell = RNG_CONTEXT.get(), c_float()
    if context is not None and begin(context) and write_uniform(cell, low, high):
        return cell.value
    return torch.empty(1).uniform_(low, high).item()


def below(limit: int) -> int:
    context, cell = RNG_CONTEXT.get(), c_int64()
    if context is not None and begin(context) and write_integer(cell, 0, limit):
        return cell.value
    return int(torch.randint(0, limit, (1,)))
