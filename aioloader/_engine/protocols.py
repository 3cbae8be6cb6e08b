"""All that the engine knows of sources, stages and runners."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from aioloader._engine.work import Block, Fault, Job, Outcome
from aioloader._plan.cursor import SourceProgress
from aioloader._plan.held import Origin
from aioloader._workers.state import WorkerState

if TYPE_CHECKING:
    from aioloader._engine.queue import StageQueue


class Signal(enum.Enum):
    WAIT = enum.auto()
    """Nothing is ready yet."""
    END = enum.auto()


class Step:
    """Work on a block's samples that any number of workers may do at once."""

    whole = False
    """One job takes the whole block."""
    fetches = False
    """It reads the dataset, so it can be timed out and hedged."""
    streams = False
    """Its samples give outputs that can be taken before its job ends."""
    skippable = True
    """`on_error` applies to it."""
    repeats = False
    """A job may be run twice at once, or given up on while it runs."""
    retries = 0

    def __init__(self, names: tuple[str, ...], queue: "StageQueue") -> None:
        """`names` are those of the stages that it runs."""
        self.names, self.name, self.queue = names, names[0], queue

    def queues_for(
        self, block: Block, slots: Sequence[int]
    ) -> Mapping["StageQueue", Sequence[int]]:
        """Where the jobs of a block's first step go. It is called outside the lock."""
        return {self.queue: slots}

    def run(self, job: Job, worker: "Worker") -> Outcome:
        """Do `job` on the calling thread. An exception fails the job's first slot."""
        raise NotImplementedError

    def run_on(self, samples: Any, size: float, block: Block, worker: "Worker") -> Outcome:
        """For a step that collates: do so with `samples`, which are not in `block` yet."""
        raise NotImplementedError

    def run_async(self, job: Job, worker: "Worker") -> Coroutine[Any, Any, Outcome]:
        """Do `job` on the event loop."""

        async def run() -> Outcome:
            return self.run(job, worker)

        return run()

    def light(self, block: Block) -> bool:
        """Whether it costs less to run on the event loop than to pass `block` to a thread."""
        return False


class Worker(ABC):
    """Runs one job after another: a thread, a task or the consumer."""

    state: WorkerState
    retired = False
    """It takes no further job."""
    committed = False
    """It takes only the jobs that are pinned to it."""
    id: int | None = None
    """The number of a worker thread."""
    is_consumer = False
    """It is the consumer, and serves the queues that are `inline`, which no other worker does."""
    clock: int | None = None
    """The CPU clock of a thread."""

    def __init__(self, name: str, queues: Sequence["StageQueue"]) -> None:
        self.name, self.queues = name, queues
        self.open: set[Any] = set()
        """Iterators that it has begun, and must close if the pass stops."""

    def adopt(self, iterator: Any) -> None:
        self.open.add(iterator)

    def forget(self, iterator: Any) -> None:
        self.open.discard(iterator)

    @property
    @abstractmethod
    def stopping(self) -> bool:
        """Whether the pass has stopped, so that a long job should end early."""

    @property
    def is_free(self) -> bool:
        """False while the consumer is running a job with this worker's copies."""
        return True

    def collates(self, block: Block) -> bool:
        """Whether it should go straight on to collate a block whose last sample it finished."""
        return True

    def wait(self, future: "Future[Any]") -> Any:
        """Block for `future`'s result, unless the pass stops."""
        return future.result()

    def set_idle(self, idle: bool) -> None:  # noqa: B027
        """Called under the lock, with whether it asked for a job in vain."""

    def give_up(self, stuck: bool) -> Callable[[], object] | None:
        """Called under the lock when its job is no longer wanted. Return what to do after."""
        return None

    def stack(self) -> str:
        return ""


class Runner(Protocol):
    def wake(self, queue: "StageQueue", name: str | None) -> Callable[[], object] | None:
        """Called under the lock when `queue` has a job, for any worker or for the one named.

        Return what to do once the lock is released.
        """


class Item(NamedTuple):
    """A sample between stages."""

    value: Any
    key: Any
    """Names it in a checkpoint: see `_plan.held`."""
    position: int
    """Keys its draws."""
    origin: Origin
    size: float
    trail: Any


class Notice(NamedTuple):
    """Failures, on their way to the consumer in the samples' order."""

    faults: Sequence[Fault]
    trail: Any


class Restored(NamedTuple):
    """After a resume, all that later stages held has now been sent again."""

    trail: Any


Entry = Item | Notice | Restored | Signal | Block
"""A `Block` among these is a whole batch, which passes the batcher by."""


class Source(Protocol):
    """Used on the consumer's thread."""

    progress: SourceProgress
    """After the blocks that have been `taken`."""

    @property
    def round_size(self) -> int | None:
        """The samples in one round of the data, once that is known."""

    def blocks(self) -> Iterator[Block | Signal]:
        """Plan what to read next."""

    def taken(self, block: Block) -> SourceProgress:
        """Count `block` as passed on, and return the progress that this makes."""

    def entries(self, block: Block) -> Iterator[tuple[int, Item | Notice | Restored]]:
        """Like `taken`, for later stages: each slot with its sample, still without a value."""


class Window(ABC):
    """Works on samples one at a time and in order, on the consumer's thread, holding some back."""

    size = 0.0
    """The bytes held, for a window that must fit in `max_buffer_bytes`."""
    if_too_large = "Make the window smaller, put it before the stage that makes samples large"
    metered = True
    """It has a row of its own in `stats()`."""
    keeps_order = False
    """It gives out what it holds before an error is raised, so that the error keeps its place."""

    @abstractmethod
    def put(self, item: Item) -> None:
        """Take in the next sample. An exception fails that sample alone."""

    @abstractmethod
    def take(self, flush: bool) -> Item | Fault | None:
        """The next output, if one is due. With `flush`, no more input is waited for."""

    @abstractmethod
    def snapshot(self) -> Any:
        """The keys held and any counters, as `_plan.held` describes. Each output asks for it."""

    @abstractmethod
    def restore(self, saved: Any, wanted: set[Any], found: dict[Any, Item]) -> Iterator[Item]:
        """Go on from a snapshot, given the inputs that it `needs`. Yield the `wanted` outputs."""

    @abstractmethod
    def needs(self, saved: Any, wanted: set[Any]) -> set[Any]:
        """The keys of the inputs that `restore` must be given."""

    @staticmethod
    @abstractmethod
    def joined(snapshots: Sequence[Any]) -> Any:
        """A snapshot that holds all that several ranks' snapshots hold."""

    def deadline(self) -> float | None:
        """When a consumer that waits should get what is held."""
        return None
