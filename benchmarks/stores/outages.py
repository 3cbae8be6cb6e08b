"""Two ranks read shards through four outages, and are killed and resumed at random moments.

Tar shards come through `s3://` and Parquet shards through links, so both clients are tried. Rank 0
is killed often. Rank 1 is killed only before and after the outages, so that a leak would show.
"""

import itertools
import json
import os
import random
import statistics
import time
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from aioloader import AioLoader, Shuffle
from aioloader.datasets import Shards

from ..fixtures import Fixtures
from ..isolate import ChildFailed, in_child
from ..lines import Line
from .weather import CALM, FORK, GONE, RESETS, STALLS, THROTTLES, WEATHERS, Store

RANKS, FILES, SAMPLES_A_FILE, SAMPLE_BYTES = 2, 8, 400, 10_000
STEP_SECONDS, STEPS_A_CHECKPOINT = 0.04, 10
OUTAGE_SECONDS = 30
ALLOWED_MIB = 30
SPELLS = [
    (CALM, 6),
    (THROTTLES, OUTAGE_SECONDS),
    (CALM, 10),
    (RESETS, OUTAGE_SECONDS),
    (CALM, 10),
    (GONE, OUTAGE_SECONDS),
    (CALM, 10),
    (STALLS, OUTAGE_SECONDS),
    (CALM, 40),  # a request that was sent at the end of the stall takes 30 s to fail
    (CALM, 6),
]

_TOTAL = 2 * FILES * SAMPLES_A_FILE
_TICK_SECONDS = 0.25


def _payload(number: int) -> bytes:
    return number.to_bytes(4) * (SAMPLE_BYTES // 4)


def _write(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    import webdataset

    numbers = iter(range(_TOTAL))
    for file in range(FILES):
        with webdataset.TarWriter(str(folder / f"{file}.tar")) as writer:
            for number in itertools.islice(numbers, SAMPLES_A_FILE):
                writer.write({"__key__": str(number), "bin": _payload(number)})
        some = itertools.islice(numbers, SAMPLES_A_FILE)
        rows = pa.Table.from_pylist([{"__key__": str(n), "bin": _payload(n)} for n in some])
        pq.write_table(rows, folder / f"{file}.parquet", 50, compression="none")


def _number(sample: dict[str, Any]) -> int:
    if sample["bin"] != _payload(number := int(sample["__key__"])):
        raise AssertionError(f"sample {number} has the wrong bytes")
    return number


def _loader(tars: object, tables: object, rank: int) -> AioLoader[Any]:
    files = f"{{0..{FILES - 1}}}"
    return AioLoader(
        Shards([f"{tars}/{files}.tar", f"{tables}/{files}.parquet"]),
        32,
        shuffle=True,
        seed=0,
        shard=(rank, RANKS),
        even=False,
        transform=[Shuffle(200), _number],
        collate_fn=list,
        max_buffer_bytes=32 << 20,
    )


def _train(url: str, rank: int, log: Path, heap: Any) -> None:
    """Log each sample's number. As a model would be, the log is rolled back to the checkpoint."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ENDPOINT_URL=url, AWS_ALLOW_HTTP="true", AWS_SECRET_ACCESS_KEY="soak")
    os.environ.update(AWS_ACCESS_KEY_ID="soak", AWS_EC2_METADATA_DISABLED="true")
    loader, checkpoint, logged = _loader("s3://bucket", url, rank), log.with_suffix(".json"), 0
    if checkpoint.exists():
        logged, state = json.loads(checkpoint.read_text())
        loader.load_state_dict(state)
    with log.open("ab", buffering=0) as file:
        file.truncate(logged)
        for step, batch in enumerate((batch for _ in itertools.count() for batch in loader), 1):
            logged += file.write(array("i", batch).tobytes())
            if step % STEPS_A_CHECKPOINT == 0:
                (new := log.with_suffix(".new")).write_text(
                    json.dumps([logged, loader.state_dict()])
                )
                new.replace(checkpoint)
                heap.value = (info := psutil.heap_info()).heap_used + info.mmap_used
            time.sleep(STEP_SECONDS)


class _Memory(NamedTuple):
    """In MiB. Resident memory also holds what has been freed and `malloc` has kept."""

    resident: float
    heap_in_use: float


class _Rank:
    def __init__(self, url: str, number: int, folder: Path) -> None:
        self._url, self.number, self.log = url, number, folder / f"rank-{number}.log"
        self.log.touch()
        self._heap = FORK.RawValue("q")
        self._process: Any = None

    def start(self) -> None:
        if self._process is None:
            arguments = self._url, self.number, self.log, self._heap
            self._process = FORK.Process(target=_train, args=arguments)
            self._process.start()

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def memory(self) -> _Memory:
        """A rank that has ended by itself fails the run."""
        if self._process is None:
            return _Memory(0, 0)
        if not self._process.is_alive():
            raise ChildFailed(f"rank {self.number} ended with status {self._process.exitcode}")
        resident = psutil.Process(self._process.pid).memory_info().rss
        return _Memory(resident / 2**20, self._heap.value / 2**20)


def _spell(
    weather: str, seconds: int, ranks: list[_Rank], doomed: list[_Rank], dice: random.Random
) -> list[_Memory]:
    """Return readings of the last rank's memory.

    A store that a process has never reached fails at once, so a killed rank waits for its return.
    """
    ticks = int(seconds / _TICK_SECONDS)
    kills, readings = {rank: dice.randrange(ticks) for rank in doomed}, []
    for tick in range(ticks):
        for rank in ranks:
            if kills.get(rank) == tick:
                rank.kill()
            if weather in (CALM, THROTTLES):
                rank.start()
        time.sleep(_TICK_SECONDS)
        readings.append([rank.memory() for rank in ranks][-1])
    return readings


def _account(folder: Path, logs: list[list[int]]) -> int:
    """Compare the logs with unbroken runs from the disk, and return the epochs that those took."""
    loaders = [_loader(folder, folder, rank) for rank in range(RANKS)]
    due: list[list[int]] = [[] for _ in loaders]
    while any(len(own) < len(log) for own, log in zip(due, logs, strict=True)):
        shares = [[number for batch in loader for number in batch] for loader in loaders]
        if sorted(itertools.chain(*shares)) != list(range(_TOTAL)):
            raise AssertionError("an epoch does not have each sample once")
        due = [own + share for own, share in zip(due, shares, strict=True)]
    for rank, (own, log) in enumerate(zip(due, logs, strict=True)):
        if own[: len(log)] != log:
            raise AssertionError(f"rank {rank} lost, repeated or reordered a sample")
    return sum(map(len, due)) // _TOTAL


def soak(fixtures: Fixtures) -> Iterator[Line]:
    (folder := fixtures.folder / "outages").mkdir()
    in_child(partial(_write, folder))
    dice, kills, memory = random.Random(0), 0, []
    with Store(folder) as store:
        ranks = [_Rank(store.url, number, folder) for number in range(RANKS)]
        try:
            for number, (weather, seconds) in enumerate(SPELLS):
                store.turn(weather)
                doomed = ranks[: 2 if number in (0, len(SPELLS) - 1) else dice.random() < 0.75]
                kills, before = kills + len(doomed), ranks[-1].log.stat().st_size
                readings = _spell(weather, seconds, ranks, doomed, dice)
                if weather == CALM and ranks[-1] not in doomed:
                    memory.append(_Memory(*map(statistics.median, zip(*readings, strict=True))))
                    if ranks[-1].log.stat().st_size == before:
                        raise ChildFailed(f"nothing was read after {SPELLS[number - 1][0]!r}")
        finally:
            for rank in ranks:
                rank.kill()
    logs = [array("i", rank.log.read_bytes()).tolist() for rank in ranks]
    epochs = in_child(partial(_account, folder, logs))
    yield Line(
        f"Samples over {epochs} epochs, 4 outages of {OUTAGE_SECONDS} s and {kills} kills",
        f"{sum(map(len, logs)):,}, the same and in the same order as in unbroken runs",
    )
    yield Line(
        "Requests from both ranks while the store throttles, resets and stalls",
        ", ".join(
            str(store.requests[WEATHERS.index(each)]) for each in (THROTTLES, RESETS, STALLS)
        ),
    )
    kinds = dict(zip(["resident memory", "heap in use"], zip(*memory, strict=True), strict=True))
    for kind, medians in kinds.items():
        yield Line(
            f"One process's median {kind} in the calm after each outage",
            ", ".join(f"{each:,.0f}" for each in medians) + " MiB",
        )
    for kind, medians in kinds.items():
        if medians[-1] > medians[0] + ALLOWED_MIB:
            raise ChildFailed(f"{kind} grew by more than {ALLOWED_MIB} MiB")
