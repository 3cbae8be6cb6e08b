"""Shuffled windows of a token file in the page cache, against DataLoader over a memory map."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from aioloader import AioLoader
from aioloader.datasets import Tokens

from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line
from ..measure import kept

TOKENS, LENGTH = 1 << 27, 2049
ROUNDS, WARM_SECONDS, TIMED_SECONDS = 7, 0.3, 0.7

Batches = Callable[[], Iterable[torch.Tensor]]


class Mapped:
    """A plain array over the map, since slices of `np.memmap` itself are slower."""

    def __init__(self, path: Path) -> None:
        self._tokens = np.asarray(np.memmap(path, np.uint16, "r"))

    def __len__(self) -> int:
        return (len(self._tokens) - 1) // (LENGTH - 1)

    def __getitem__(self, index: int) -> torch.Tensor:
        start = index * (LENGTH - 1)
        return torch.from_numpy(self._tokens[start : start + LENGTH].astype(np.int64))


def from_disk(size: int, fixtures: Fixtures) -> Iterator[Line]:
    path = fixtures.folder / "tokens.bin"
    np.random.default_rng(0).integers(50_000, size=TOKENS, dtype=np.uint16).tofile(path)
    peers = {n: partial(_dataloader, path, size, n) for n in (0, 1, 2)}
    swept = {n: in_child(partial(_rate, peer)) for n, peer in peers.items()}
    print(f"sweep of num_workers: {swept}", file=sys.stderr)
    best = max(swept, key=swept.__getitem__)
    sides = [partial(_aioloader, path, size), peers[best], partial(_bare, path, size)]
    rates: dict[Batches, list[float]] = {side: [] for side in sides}
    for turn in range(ROUNDS):
        for side in sides[:: -1 if turn % 2 else 1]:
            rates[side].append(in_child(partial(_rate, side)))
    ours, theirs, limit = rates.values()
    what = f"Batches of {size} x {LENGTH:,}: `Tokens` and"
    yield Line(f"{what} DataLoader (`num_workers={best}`)", _compared(ours, theirs))
    yield Line(f"{what} a bare loop", _compared(ours, limit))


def _aioloader(path: Path, size: int) -> Iterable[torch.Tensor]:
    return AioLoader(Tokens(path, LENGTH, dtype="uint16", overlap=1), size, shuffle=True)


def _dataloader(path: Path, size: int, workers: int) -> Iterable[torch.Tensor]:
    forked = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    return DataLoader(Mapped(path), size, shuffle=True, num_workers=workers, **forked)


def _bare(path: Path, size: int) -> Iterator[torch.Tensor]:
    windows, dice = Mapped(path), np.random.default_rng(0)
    while True:
        yield torch.stack([windows[i] for i in dice.integers(len(windows), size=size).tolist()])


def _rate(make: Batches) -> float:
    loader = kept(make())
    batches = kept(batch for _ in iter(int, 1) for batch in loader)
    if next(batches).shape[1] != LENGTH:
        raise AssertionError("a sample has the wrong length")
    for seconds in WARM_SECONDS, TIMED_SECONDS:
        start, total = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            total += len(next(batches))
    return total / elapsed


def _compared(ours: list[float], theirs: list[float]) -> str:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return (
        f"{statistics.median(ours):,.0f} and {statistics.median(theirs):,.0f} samples a second; "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )
