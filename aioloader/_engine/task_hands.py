"""What runs on an event loop: tasks, and the flights that they share."""

import asyncio
import traceback
from collections import deque
from collections.abc import Awaitable, Iterator
from types import FrameType
from typing import Any

from aioloader._engine.steps import Steps
from aioloader._engine.work import Batch, Hand, Job, Lane
from aioloader._runners.loop import call_soon


class TaskHand(Hand):
    """A task. It has a job of its own, or one slot of a flight, or waits on its bell."""

    def __init__(
        self, name: str, lane: Lane, loop: asyncio.AbstractEventLoop, steps: Steps
    ) -> None:
        super().__init__(name, [lane])
        self.loop = loop
        self.task: asyncio.Task[None] | None = None
        self.flight: Flight | None = None
        self.slot = 0
        self.fetch: Awaitable[Any] | None = None
        self.bell: asyncio.Future[None] | None = None
        self.closing = False
        self._steps = steps

    def collates(self, batch: Batch) -> bool:
        return self._steps.collates_lightly(batch)

    def give_up(self, job: Job, stuck: bool) -> None:
        self.retired = True
        call_soon(self.loop, self.cancel)

    def cancel(self) -> None:
        """Once only, so that clean-up which awaits is not cut short."""
        if self.task is not None and not self.closing:
            self.closing = True
            self.task.cancel()

    def stack(self) -> str:
        frames = ((frame, frame.f_lineno) for frame in _frames(self.fetch))
        return "".join(traceback.StackSummary.extract(frames).format())


class Flight(Hand):
    """A chunk of fetches that many tasks work on at once. Only the loop's thread changes it.

    Its samples are reported to the board together, which costs a fraction of a job each.
    """

    def __init__(self, job: Job) -> None:
        super().__init__("the event loop", [job.lane])
        self.job: Job = job
        self.waiting = deque(job.slots)
        self.flying: dict[int, TaskHand] = {}
        self.landed: dict[int, Any] = {}
        """The samples that have not been reported yet, by slot. Their times are in that order."""
        self.began: list[float] = []
        self.took: list[float] = []

    def unload(self) -> tuple[dict[int, Any], list[float], list[float]]:
        load = self.landed, self.began, self.took
        self.landed, self.began, self.took = {}, [], []
        return load

    def stack(self) -> str:
        return "".join(dict.fromkeys(hand.stack() for hand in self.flying.copy().values()))


def _frames(awaitable: Any) -> Iterator[FrameType]:
    while awaitable is not None:
        for prefix in ("cr", "gi", "ag"):
            if (frame := getattr(awaitable, f"{prefix}_frame", None)) is not None:
                yield frame
                link = "gi_yieldfrom" if prefix == "gi" else f"{prefix}_await"
                awaitable = getattr(awaitable, link)
                break
        else:
            return
