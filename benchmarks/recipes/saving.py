"""How long `state_dict()` takes while a large `Shuffle` window is full."""

import itertools
import json
import statistics
import time
from collections.abc import Iterator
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
    saves = [s for _ in range(_CHILDREN) for s in in_child(partial(_saves, fixtures.folder))]
    seconds, sizes = zip(*saves, strict=True)
    yield Line(
        f"`state_dict()` with `Shuffle({WINDOW:_})` on {FILES} JSONL shards",
        f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), for "
        f"{max(sizes) / 1e6:.1f} MB of JSON",
    )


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
