"""How long `state_dict()` takes while a large `Shuffle` window is full."""

import itertools
import json
import random
import statistics
import time
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from aioloader import AioLoader, Shuffle
from aioloader.datasets import Shards

from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line

WINDOW, FILES, LINES_A_FILE = 100_000, 16, 20_000
_CHILDREN, _SAVES_A_CHILD, _STEPS_BETWEEN = 3, 3, 200


def state(fixtures: Fixtures) -> Iterator[Line]:
    lines = "".join(f'{{"text": "document {number}"}}\n' for number in range(LINES_A_FILE))
    for number in range(FILES):
        (fixtures.folder / f"window-{number}.jsonl").write_text(lines)
    saves: list[tuple[float, int]] = []
    bare: list[float] = []
    for _ in range(_CHILDREN):
        saves += in_child(partial(_saves, fixtures.folder))
        bare += in_child(_bare_saves)
    seconds, sizes = zip(*saves, strict=True)
    yield Line(
        f"`state_dict()` with `Shuffle({WINDOW:_})` on {FILES} JSONL shards",
        f"{_spread(seconds)}, for {max(sizes) / 1e6:.1f} MB of JSON",
    )
    yield Line("A bare loop that writes the same lists and checksum", _spread(bare))


def _spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def _saves(folder: Path) -> list[tuple[float, int]]:
    """The seconds and the size of each of a few saves along one pass."""
    shards, saves = Shards(folder / "window-*.jsonl"), []
    loader = AioLoader(shards, 256, shuffle=True, seed=0, transform=[Shuffle(WINDOW)])
    batches = iter(loader)
    for _ in range(_SAVES_A_CHILD):
        for _ in itertools.islice(batches, _STEPS_BETWEEN):
            pass
        start = time.perf_counter()
        saved = loader.state_dict()
        saves.append((time.perf_counter() - start, len(json.dumps(saved))))
        if len(saved["more"]["shards"]["held"]) < WINDOW - 1:
            raise AssertionError("the window was not full")
    return saves


def _bare_saves() -> list[float]:
    """A shuffled window holds each sample with its position and its address, as plain tuples."""
    dice, seconds = random.Random(0), []
    stamp, window = dice.getrandbits(60), []
    for number in range(WINDOW):
        at = number // 8 * 26
        address = 0, 0, number % FILES, stamp, at, at, at + 26
        window.append((dice.getrandbits(62), address, {"text": f"document {number}"}))
    dice.shuffle(window)
    for _ in range(_SAVES_A_CHILD):
        start = time.perf_counter()
        positions = [held[0] for held in window]
        addresses = [list(held[1]) for held in window]
        saved = {"window": positions, "positions": positions.copy(), "held": addresses}
        zlib.crc32(json.dumps(saved, sort_keys=True, check_circular=False).encode())
        seconds.append(time.perf_counter() - start)
    return seconds
