"""Downloads files in ranges, on many connections and ahead of their reader.

The reader owns all the state here. Only futures cross to the thread that makes the requests.
"""

import asyncio
import bisect
import heapq
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from aioloader._sources.shards.background import Background
from aioloader.datasets._cache import Cache
from aioloader.datasets._contents import Contents
from aioloader.datasets._files import File, Version

Range = tuple[int, int]
Fetch = Callable[[int, int], Awaitable[memoryview]]

_MOST_REQUESTS = 64
_SMALLEST_CHUNK, _LARGEST_CHUNK, _CACHED_CHUNK = 1 << 17, 2 << 20, 1 << 20
_FIRST_BYTES_AHEAD = 16 << 20
_WORTH_A_REQUEST = 1 << 15
"""A gap that is smaller costs less to download than to leave out."""


class Plan(NamedTuple):
    """What a format will read."""

    steps: Sequence[Sequence[Range]]
    """In order. The ranges of one step are read side by side, each from its start to its end."""
    exact: bool = False
    """It reads each byte once and never another, so ranges need not be widened for the cache."""


Planner = Callable[[int, Fetch], Awaitable[Plan]]
"""Given a file's size, and a way to read it."""


class Downloader:
    """Shares a budget of bytes among the files of one dataset, by how soon each is needed."""

    def __init__(
        self, background: Background, cache: Cache | None, lanes: int, most_bytes: float
    ) -> None:
        self.background, self.cache, self._lanes = background, cache, lanes
        self._most_bytes, self._allowed = most_bytes, min(most_bytes, _FIRST_BYTES_AHEAD)
        chunk = int(min(max(most_bytes / lanes / 4, _SMALLEST_CHUNK), _LARGEST_CHUNK))
        self.chunk = _CACHED_CHUNK if cache else chunk
        self.requests = asyncio.Semaphore(_MOST_REQUESTS)
        self._downloads: dict[Download, None] = {}

    def begin(self, file: File, planner: Planner) -> "Download":
        download = Download(self, file, planner)
        self._downloads[download] = None
        return download

    def forget(self, download: "Download") -> None:
        self._downloads.pop(download, None)

    def took(self, size: int) -> None:
        """The budget starts small, so that a short pass or a slow link is not swamped."""
        self._allowed = min(self._most_bytes, self._allowed + size)

    def top_up(self, current: "Download") -> None:
        quota = self._allowed / self._lanes
        current.request_ahead(quota)
        lanes = [0.0] * self._lanes  # the bytes that each will read before its next file
        for download in self._downloads:
            if lanes[0] >= quota:
                break
            heapq.heapreplace(lanes, lanes[0] + download.request_ahead(quota - lanes[0]))

    def wait(self, current: "Download", future: Future[Any]) -> None:
        """Meanwhile, start on each file whose size becomes known."""
        while True:
            unopened = [each.opened for each in self._downloads if not each.opened.done()]
            self.top_up(current)
            self.background.wait_for_any([future, *unopened])
            if future.done():
                return


class _Chunk:
    def __init__(self, start: int, end: int) -> None:
        self.start, self.end, self.unread = start, end, end - start
        self.future: Future[memoryview] | None = None
        self.data: memoryview | None = None
        self.dropped = False


class Download(Contents):
    def __init__(self, downloader: Downloader, file: File, planner: Planner) -> None:
        self._downloader, self._file = downloader, file
        self._version: Version | None = None
        self._exact = False
        self._chunks: list[_Chunk] = []
        """By offset."""
        self._unrequested: deque[_Chunk] = deque()
        self._requested: set[_Chunk] = set()
        self._latest = _Chunk(0, 0)
        self._held = self._left = 0
        self._trust = math.inf
        """After a jump, no more is read ahead than has been read since."""
        self.opened = downloader.background.submit(self._head, planner)

    async def _head(self, planner: Planner) -> tuple[Version, int, Plan]:
        async with self._downloader.requests:
            version = await self._file.head()
        stamp = await self._file.stamp(version)
        return version, stamp, await planner(version.size, lambda a, b: self._get(a, b, version))

    async def _get(self, start: int, end: int, version: Version) -> memoryview:
        async with self._downloader.requests:
            if (cache := self._downloader.cache) is not None:
                return await cache.get(self._file, start, end, version)
            return await self._file.get(start, end, version)

    def _open(self) -> int:
        self._downloader.wait(self, self.opened)
        self._take_plan()
        return self.opened.result()[1]

    def _take_plan(self) -> None:
        if self._version is None and self.opened.done() and not self.opened.exception():
            self._version, _, plan = self.opened.result()
            self.size = self._version.size
            self._follow(plan)

    def _follow(self, plan: Plan) -> None:
        self._drop_all()
        chunk, self._exact = self._downloader.chunk, plan.exact
        if plan.exact:
            ranges = [each for step in plan.steps for each in _side_by_side(step, chunk)]
        else:
            wanted = [each for step in plan.steps for each in step]
            ranges = _on_grid(wanted, chunk, self.size, whole=self._downloader.cache is not None)
        self._unrequested = deque(_Chunk(*each) for each in ranges)
        self._chunks = sorted(self._unrequested, key=lambda chunk: chunk.start)
        self._left = sum(end - start for start, end in ranges)

    def request_ahead(self, most: float) -> float:
        """Return how much of it is still to be read."""
        self._take_plan()
        if self._version is None:
            return 0.0 if self.opened.done() else math.inf
        while self._unrequested and self._held < min(most, self._trust):
            self._request(self._unrequested.popleft())
        return self._left

    def _request(self, chunk: _Chunk) -> None:
        if not chunk.dropped and chunk not in self._requested:
            submit = self._downloader.background.submit
            chunk.future = submit(self._get, chunk.start, chunk.end, self._version)
            self._requested.add(chunk)
            self._held += chunk.end - chunk.start

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        chunk = self._latest
        if chunk.data is None or not chunk.start <= offset < chunk.end:
            chunk = self._latest = self._awaited(offset, len(buffer))
        assert chunk.data is not None
        part = chunk.data[offset - chunk.start : offset - chunk.start + len(buffer)]
        buffer[: len(part)] = part
        chunk.unread -= len(part)
        if self._exact and chunk.unread <= 0:
            self._drop(chunk)
        return len(part)

    def _planned(self, offset: int) -> _Chunk | None:
        place = bisect.bisect_right(self._chunks, offset, key=lambda chunk: chunk.start)
        chunk = self._chunks[place - 1] if place else None
        return chunk if chunk and offset < chunk.end and not chunk.dropped else None

    def _awaited(self, offset: int, size: int) -> _Chunk:
        chunk = self._planned(offset)
        if self._exact and chunk is None:
            chunk = _Chunk(offset, min(offset + size, self.size))
            self._left += chunk.unread
        elif chunk is None or not (self._exact or self._is_due(chunk)):
            self._follow(Plan([[(offset, self.size)]]))
            chunk, self._trust = self._chunks[0], 0
        if chunk.data is None:
            if not self._exact:
                self.pass_over(offset)
            self._request(chunk)
            if self._unrequested and self._unrequested[0] is chunk:
                self._unrequested.popleft()
            assert chunk.future is not None
            self._downloader.took(chunk.end - chunk.start)
            self._downloader.wait(self, chunk.future)
            chunk.data = chunk.future.result()
            self._trust += len(chunk.data)
        return chunk

    def has(self, start: int, end: int) -> bool:
        while (chunk := self._planned(start)) and (future := chunk.future) and future.done():
            if future.cancelled() or future.exception():
                break
            if (start := chunk.end) >= end:
                return True
        return False

    def _is_due(self, chunk: _Chunk) -> bool:
        return chunk in self._requested or chunk is self._unrequested[0]

    def pass_over(self, offset: int) -> None:
        for chunk in [chunk for chunk in self._requested if chunk.end <= offset]:
            self._drop(chunk)

    def _drop(self, chunk: _Chunk) -> None:
        if chunk.future is not None:
            chunk.future.cancel()
            self._requested.remove(chunk)
            self._held -= chunk.end - chunk.start
            self._left -= chunk.end - chunk.start
        chunk.future, chunk.data, chunk.dropped = None, None, True

    def _drop_all(self) -> None:
        for chunk in list(self._requested):
            self._drop(chunk)

    def close(self) -> None:
        self._downloader.forget(self)
        self.opened.cancel()
        self._drop_all()


def _joined(ranges: Sequence[Range], gap: int, longest: float) -> list[Range]:
    joined: list[Range] = []
    for start, end in sorted(ranges):
        if joined and start <= joined[-1][1] + gap and end - joined[-1][0] <= longest:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return joined


def _on_grid(ranges: Sequence[Range], chunk: int, size: int, whole: bool) -> list[Range]:
    """Cut at multiples of `chunk`. `whole` cells are the same wherever reading begins."""
    ranges = [(start, min(end, size)) for start, end in ranges if start < size]
    if whole:
        ranges = [(a - a % chunk, min(b + -b % chunk, size)) for a, b in ranges]
    return [
        (max(start, cell), min(end, cell + chunk))
        for start, end in _joined(ranges, _WORTH_A_REQUEST, math.inf)
        for cell in range(start - start % chunk, end, chunk)
    ]


def _side_by_side(ranges: Sequence[Range], chunk: int) -> list[Range]:
    """Cut `ranges` into chunks, in the order in which readers that keep pace would need them."""
    due = [
        ((at - start) / (end - start), at, min(at + chunk, end))
        for start, end in _joined(ranges, 0, chunk)
        for at in range(start, end, chunk)
    ]
    return [(start, end) for _, start, end in sorted(due)]
