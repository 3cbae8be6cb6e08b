"""Chooses the lanes of a pass, and who serves each."""

import functools
from collections.abc import Sequence
from typing import Any

from aioloader._engine.resources import Resources
from aioloader._engine.tuning import Width, chunk_size
from aioloader._engine.work import Lane, Tuned, Venue
from aioloader._errors import warn
from aioloader._isolation.worker_state import Isolation
from aioloader._options import Options
from aioloader._runners import host
from aioloader._shape import Shape, awaits
from aioloader._stats.report import gil_enabled

MOST_THREADS = 256
MOST_FETCHES = 1024

_CHUNK_SECONDS = 0.002
_REMOTE_CHUNK_SECONDS = 0.02


class Layout:
    def __init__(
        self,
        dataset: Any,
        shape: Shape,
        options: Options,
        isolation: Isolation,
        resources: Resources,
        batch_size: int,
    ) -> None:
        self._dataset, self._options, self._resources = dataset, options, resources
        self._batch_size = batch_size
        self.cores = host.cores()
        self._descriptors = host.spare_descriptors()
        self.threads = MOST_THREADS if options.num_workers is None else options.num_workers
        inline = options.num_workers == 0

        self.on_loop = self._loop_lane(shape) if shape.awaited else None
        self.blocking = self._blocking_lanes(shape, isolation) if shape.sync else []
        self.cpu = self._cpu_lane(inline or isolation.serial_functions)
        self.lanes = [self.cpu, *self.blocking, *([self.on_loop] if self.on_loop else [])]

        self._owners: dict[Lane, int] = {}
        self.on_consumer: list[Lane] = []
        own = self.blocking if shape.stream or isolation.serial else []
        if isolation.serial_functions:
            own = [self.cpu, *own]
        if inline:
            self.on_consumer = [self.cpu, *self.blocking]
        elif isolation.on_consumer:
            self.on_consumer = own
        else:
            streams = self.blocking if shape.stream else []
            self._owners = {lane: streams.index(lane) if lane in streams else 0 for lane in own}
            for lane in own if isolation.handles else ():
                lane.exclusive = lane.gated = True
        self.on_threads = [
            lane for lane in (self.cpu, *self.blocking) if lane not in self.on_consumer
        ]
        if options.executor != "thread":
            self.cpu.venue = Venue.EXECUTOR
        for lane in self.on_consumer:
            lane.venue, lane.gated = Venue.CONSUMER, True
        self.reserved = len(set(self._owners.values()))
        """Workers below this id each have a lane that no other may serve."""

    def lanes_of(self, worker: int) -> Sequence[Lane]:
        lanes = [lane for lane in self.on_threads if self._owners.get(lane, worker) == worker]
        if worker < self.reserved < self.threads:
            return [lane for lane in lanes if lane in self._owners]  # others do the rest
        return lanes

    def lane_for(self, index: Any) -> Lane:
        if self.on_loop is not None and (not self.blocking or awaits(self._dataset, index)):
            return self.on_loop
        return self.blocking[0]

    def _loop_lane(self, shape: Shape) -> Lane:
        fixed = 1 if shape.stream else self._options.concurrency
        opening = self._opening(shape.batched)
        most = min(MOST_FETCHES, self._descriptors)
        width = Width(min(opening, most), most, opening, cores=None)
        lane = self._lane("loop", fixed, width, 0.0, shape.stream or shape.batched)
        lane.venue = Venue.LOOP
        return lane

    def _blocking_lanes(self, shape: Shape, isolation: Isolation) -> list[Lane]:
        options = self._options
        alone = shape.stream or isolation.serial or options.num_workers == 0
        whole = shape.stream or shape.batched
        seconds = 0.0 if options.guarded else _CHUNK_SECONDS
        make = functools.partial(
            self._lane,
            fixed=1 if alone else options.num_workers,
            width=self._thread_width(whole),
            chunk_seconds=seconds,
            whole=whole,
        )
        return [make(f"blocking {n}") for n in range(isolation.streams if shape.stream else 1)]

    def _cpu_lane(self, alone: bool) -> Lane:
        options = self._options
        whole = options.transform is None
        fixed = 1 if alone else options.num_workers
        if options.executor == "interpreter":
            fixed = fixed or 2 * self.cores  # a chunk waits ready for each interpreter
        seconds = _CHUNK_SECONDS if options.executor == "thread" else _REMOTE_CHUNK_SECONDS
        lane = self._lane("cpu", fixed, self._thread_width(whole), seconds, whole)
        lane.unused = whole and self.on_loop is None
        return lane

    def _opening(self, whole: bool) -> int:
        return max(4, 32 // self._batch_size) if whole else 32

    def _thread_width(self, whole: bool) -> Width:
        most = min(MOST_THREADS, self._descriptors)
        return Width(
            min(self.cores, 4, most), most, self._opening(whole), self.cores, gil_enabled()
        )

    def _lane(
        self, name: str, fixed: int | None, width: Width, chunk_seconds: float, whole: bool
    ) -> Lane:
        tuned = self._resources.tuned((name, fixed), Tuned(None if fixed else width))
        lane = Lane(fixed or (tuned.width or width).limit, tuned, chunk_seconds, whole)
        if tuned.cost is not None and chunk_seconds:
            lane.chunk = chunk_size(tuned.cost, chunk_seconds)
        return lane


def check_handles(isolation: Isolation, options: Options, announce: bool) -> None:
    """Explain why `isolation="auto"` reads serially, and refuse what that rules out."""
    if not isolation.handles or not (isolation.serial or isolation.serial_functions):
        return
    path, handle = next(iter(isolation.handles.items()))
    cause = f"{path} is an open {type(handle).__name__}, which threads cannot share"
    fix = (
        "To read in parallel, open it on first use, so that each worker opens its own: set the "
        "attribute to None in __init__, and in __getitem__ open it if it is None. If sharing it "
        "is safe, or worker_init_fn reopens it, pass isolation='copy'"
    )
    if isolation.serial and (options.guarded or (options.timeout and isolation.on_consumer)):
        raise ValueError(f"{cause}, so a read cannot be timed out or hedged. {fix}")
    if announce:
        warn(f"{cause}, so it is used serially, and only while you wait for a batch. {fix}")
