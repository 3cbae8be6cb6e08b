"""`numpy.random.SeedSequence` for many seeds at once. Singly, it is most of a generator's cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import NDArray

Words = NDArray[np.uint32]


def _constants(first: int, factor: int, count: int) -> Words:
    return np.array([[first * pow(factor, n, 2**32) % 2**32] for n in range(count + 1)], np.uint32)


# These are fixed by numpy's promise that a seed always gives the same stream.
_INTO_POOL = _constants(0x43B0D7E5, 0x931E8875, 16)
_OUT_OF_POOL = _constants(0x8B51F9DD, 0x58F38DED, 8)
_LEFT, _RIGHT, _HALF = np.uint32(0xCA01F9DD), np.uint32(0x4973F715), np.uint32(16)
_OTHERS = [np.delete(np.arange(4), row) for row in range(4)]


class Prepared(ISpawnableSeedSequence):
    """Stands for `SeedSequence(seed)`, and already has the state that `PCG64` asks of that."""

    _real: np.random.SeedSequence | None = None

    def __init__(self, seed: int, state: NDArray[np.uint64]) -> None:
        self._seed, self._state = seed, state

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == 4 and dtype is np.uint64:
            return self._state
        return self._sequence().generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._sequence().spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sequence(), name)

    def __reduce__(self) -> Any:
        return self._sequence().__reduce__()

    def _sequence(self) -> np.random.SeedSequence:
        self._real = self._real or np.random.SeedSequence(self._seed)
        return self._real


def prepare(seeds: Sequence[int]) -> list[Prepared]:
    return list(map(Prepared, seeds, states_of(seeds)))


def states_of(seeds: Sequence[int]) -> NDArray[np.uint64]:
    """A row for each seed, which must be below 2**64: the four words that `PCG64` starts from."""
    pool = np.zeros((4, len(seeds)), np.uint32)
    pool[:2] = np.array(seeds, "<u8").view("<u4").reshape(-1, 2).T
    pool = _hashed(pool, _INTO_POOL[:5])
    for row, others in enumerate(_OTHERS):
        constants = _INTO_POOL[4 + 3 * row : 8 + 3 * row]
        pool[others] = _folded(_LEFT * pool[others] - _RIGHT * _hashed(pool[row], constants))
    words = _hashed(np.concatenate([pool, pool]), _OUT_OF_POOL)
    return np.ascontiguousarray(words.T, "<u4").view("<u8").astype(np.uint64, copy=False)


def _hashed(words: Words, constants: Words) -> Words:
    return _folded((words ^ constants[:-1]) * constants[1:])


def _folded(words: Any) -> Words:
    words ^= words >> _HALF
    return words  # type: ignore[no-any-return]
