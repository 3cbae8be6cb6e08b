"""A seeded shuffle that can be read at any position, in constant memory.

It uses no library's generator, so an order never changes with another package's version.
"""

import math
from collections.abc import Iterator, Sized

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import RandomSampler

from aioloader._util.seeds import derive

Words = NDArray[np.uint64]

_SORTED_UP_TO = 4096  # a Feistel network is visibly uneven on small domains
_ROUNDS = 8


def mix(words: Words, key: int) -> Words:
    """The SplitMix64 output function, over a keyed counter."""
    words = words * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


class Permutation:
    def __init__(self, length: int, seed: int, epoch: int, round: int = 0) -> None:
        self._length = length
        seed = derive(seed, "round", round) if round else seed
        self._keys = [derive(seed, epoch, "order", number) for number in range(_ROUNDS)]
        self._table: NDArray[np.int64] | None = None
        if length <= _SORTED_UP_TO:
            ranks = mix(np.arange(length, dtype=np.uint64), self._keys[0])
            self._table = np.argsort(ranks, kind="stable")

    def __getitem__(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._table is not None:
            return self._table[positions]
        values = self._scramble(positions.astype(np.uint64))
        # The network permutes a square, a little larger than the range: step on until back in it.
        while (outside := values >= np.uint64(self._length)).any():
            values[outside] = self._scramble(values[outside])
        return values.astype(np.int64)

    def _scramble(self, values: Words) -> Words:
        side = np.uint64(math.isqrt(self._length - 1) + 1)
        left, right = np.divmod(values, side)
        for key in self._keys:
            left, right = right, (left + mix(right, key) % side) % side
        return left * side + right


class SeededSampler(RandomSampler):
    """`loader.sampler` under `seed=` and `shuffle=True`. Frameworks tell it the epoch."""

    def __init__(self, data_source: Sized, seed: int) -> None:
        super().__init__(data_source)
        self.seed = seed
        self.epoch = 0
        self.told: int | None = None
        """An epoch given to `set_epoch` that the loader has not acted on yet."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.told = epoch

    def follow(self, epoch: int) -> None:
        """Take an epoch that the loader knows of already."""
        self.epoch, self.told = epoch, None

    def __iter__(self) -> Iterator[int]:
        length = len(self.data_source)
        order = Permutation(length, self.seed, self.epoch)
        for first in range(0, length, _SORTED_UP_TO):
            yield from order[np.arange(first, min(first + _SORTED_UP_TO, length))].tolist()
