"""Makes the queue of each step of a pass, and says who serves it."""

from collections.abc import Hashable, Sequence

from aioloader._engine.admission import RunsOn
from aioloader._engine.queue import StageQueue
from aioloader._engine.rotation import RotatingQueue
from aioloader._options import Options
from aioloader._pass.resources import Resources
from aioloader._pass.spec import Spec
from aioloader._stages.chain import Function
from aioloader._stats.report import gil_enabled
from aioloader._tuning import host
from aioloader._tuning.costs import Allowance
from aioloader._tuning.limit import ConcurrencyLimit
from aioloader._tuning.load import Learnt
from aioloader._tuning.pacer import Pacer
from aioloader._tuning.width import WidthSearch
from aioloader._workers import kinds
from aioloader._workers.isolation import Isolation
from aioloader._workers.observer import Observer

MOST_THREADS = 256
MOST_FETCHES = 1024

_CHUNK_SECONDS = 0.002
_REMOTE_CHUNK_SECONDS = 0.02


class Queues:
    def __init__(self, spec: Spec, isolation: Isolation, resources: Resources) -> None:
        self._spec, self._options = spec, spec.options
        self._isolation, self._resources = isolation, resources
        self.cores = host.cores()
        self._descriptors = host.spare_descriptors()
        self.all: list[StageQueue] = []
        """Latest step first, which is the order in which workers look for a job."""
        self._pinning: list[StageQueue] = []
        """Those with jobs that only the thread that began them can go on with."""

    def search(self) -> WidthSearch | None:
        """A trial makes some batches late, so there is none where lateness has consequences."""
        if self._options.timeout or self._options.max_wait:
            return None
        return self._resources.recall("width", Learnt(None, search=WidthSearch())).search

    def helped(self) -> list[StageQueue]:
        """Those whose jobs the consumer may do. It can neither give up on one nor pass it by."""
        options = self._options
        impatient = options.timeout or options.max_wait or options.guarded or not options.in_order
        if impatient or (options.worker_init_fn is not None and not options.num_workers):
            return []
        free = [q for q in self.at(RunsOn.THREADS) if q.learnt.limit is not None or q.narrows]
        return [queue for queue in free if not (queue.pacer or queue in self._pinning)]

    def at(self, *venues: RunsOn) -> list[StageQueue]:
        return [queue for queue in self.all if queue.runs_on in venues]

    def for_imitation(self, readers: int) -> StageQueue:
        """One queue for both fetching and collating, since one worker must do both for a batch."""
        isolation, options, stream = self._isolation, self._options, self._spec.shape.stream
        workers, on_consumer = readers or options.num_workers or 1, isolation.on_consumer
        kind = RotatingQueue if options.in_order or stream or on_consumer else StageQueue
        observers = [each for each in (isolation.of_dataset, isolation.of_collate) if each]
        queue = kind(
            RunsOn.CONSUMER if on_consumer else RunsOn.THREADS,
            workers,
            self._resources.recall(("batches", workers), Learnt(None)),
            whole=True,
            exclusive=bool(isolation.handles),
            narrows=not stream,
            pacer=self.pacer("fetch", None if stream else options.rate),
            observers=observers,
        )
        return self._add(queue)

    def for_fetch(self, readers: int, whole: bool) -> list[StageQueue]:
        """One for each of `readers`, or without any, one for each kind of part of the dataset."""
        shape, options, isolation = self._spec.shape, self._options, self._isolation
        queues = []
        pacer = self.pacer("fetch", None if shape.stream else options.rate)
        if shape.sync:
            own = bool(readers) or isolation.serial
            fixed = 1 if own else options.num_workers
            seconds = 0.0 if options.guarded else _CHUNK_SECONDS
            for number in range(readers or 1):
                owner = number if own else None
                queues.append(
                    self._on_threads(
                        ("fetch", number),
                        fixed,
                        whole,
                        seconds,
                        owner,
                        pacer,
                        [None if shape.sharded else isolation.of_dataset],
                    )
                )
        if shape.awaited and not shape.sharded:
            fixed, owner = (1, 0) if shape.stream else (options.concurrency, None)
            queues.append(self._on_loop("fetch", fixed, whole, owner, pacer))
        return queues

    def for_parts(self) -> list[StageQueue]:
        """For a `Mix`'s map-style parts: those that block, and those that await."""
        shape, options, isolation, queues = self._spec.shape, self._options, self._isolation, []
        if shape.indexed:
            fixed, owner = (1, 0) if isolation.serial else (options.num_workers, None)
            rest = _CHUNK_SECONDS, owner, None, [isolation.of_dataset]
            queues.append(self._on_threads("parts", fixed, False, *rest))
        if shape.awaited:
            queues.append(self._on_loop("parts", options.concurrency, False, None, None))
        return queues

    def for_stages(self, group: Sequence[Function]) -> StageQueue:
        first, options = group[0], self._options
        name, own = ("stage", first.name), first.settings
        pacer = self.pacer(name, own.rate)
        if first.awaits:
            return self._on_loop(name, own.concurrency or options.concurrency, False, None, pacer)
        fixed = own.concurrency or options.num_workers
        if first.executor == "interpreter":
            fixed = fixed or 2 * self.cores  # a chunk waits ready for each interpreter
        remote = first.executor != "thread"
        seconds = _REMOTE_CHUNK_SECONDS if remote else _CHUNK_SECONDS
        observers = [self._isolation.of_stages[function.number] for function in group]
        queue = self._for_functions(name, fixed, False, seconds, pacer, observers, remote)
        self._pinning += [queue] * first.yields
        return queue

    def for_collate(self, beside: StageQueue | None = None) -> StageQueue:
        """It can share `beside`, unless watching it would hold up that queue's other jobs."""
        if beside is not None and self._isolation.of_collate is None:
            return beside
        workers, observers = self._options.num_workers, [self._isolation.of_collate]
        return self._for_functions("collate", workers, True, 0.0, None, observers, False)

    def pacer(self, name: Hashable, rate: float | None) -> Pacer | None:
        """It outlasts the pass, so that the next does not begin with a burst."""
        if rate is None:
            return None
        return self._resources.recall((name, "rate", rate), Learnt(None, Pacer(float(rate)))).pacer

    def _for_functions(
        self,
        name: Hashable,
        fixed: int | None,
        whole: bool,
        seconds: float,
        pacer: Pacer | None,
        observers: Sequence[Observer | None],
        remote: bool,
    ) -> StageQueue:
        fixed, owner = (1, 0) if self._isolation.serial_functions else (fixed, None)
        return self._on_threads(name, fixed, whole, seconds, owner, pacer, observers, remote)

    def _on_threads(
        self,
        name: Hashable,
        fixed: int | None,
        whole: bool,
        seconds: float,
        owner: int | None,
        pacer: Pacer | None,
        observers: Sequence[Observer | None],
        remote: bool = False,
    ) -> StageQueue:
        isolation, runs_on = self._isolation, RunsOn.EXECUTOR if remote else RunsOn.THREADS
        exclusive = owner is not None and bool(isolation.handles)
        if self._options.num_workers == 0 or (owner is not None and isolation.on_consumer):
            runs_on, fixed, owner, exclusive = RunsOn.CONSUMER, 1, None, False
        most = min(MOST_THREADS, self._descriptors)
        limit = ConcurrencyLimit(
            min(self.cores, 4, most), most, self._opening(whole), self.cores, gil_enabled()
        )
        return self._add(
            StageQueue(
                runs_on,
                *self._recall((name, "threads"), fixed, limit),
                chunk_seconds=seconds,
                whole=whole,
                exclusive=exclusive,
                narrows=owner is None and fixed is not None and fixed == self._options.num_workers,
                owner=owner,
                pacer=pacer,
                observers=[each for each in observers if each and runs_on is not RunsOn.CONSUMER],
                allowance=Allowance(self.cores, self._descriptors, self._options.max_buffer_bytes),
            )
        )

    def _on_loop(
        self, name: Hashable, fixed: int | None, whole: bool, owner: int | None, pacer: Pacer | None
    ) -> StageQueue:
        opening, most = self._opening(whole), min(MOST_FETCHES, self._descriptors)
        limit = ConcurrencyLimit(min(opening, most), most, opening, cores=None)
        learnt = self._recall((name, "loop"), fixed, limit)
        bundles = not (self._options.guarded and name == "fetch")
        queue = StageQueue(
            RunsOn.LOOP, *learnt, bundles=bundles, whole=whole, owner=owner, pacer=pacer
        )
        return self._add(queue)

    def _opening(self, whole: bool) -> int:
        return max(4, 32 // self._spec.sampling.block) if whole else 32

    def _recall(
        self, name: Hashable, fixed: int | None, limit: ConcurrencyLimit
    ) -> tuple[int, Learnt]:
        learnt = self._resources.recall((name, fixed), Learnt(None if fixed else limit))
        return fixed or (learnt.limit or limit).limit, learnt

    def _add(self, queue: StageQueue) -> StageQueue:
        self.all.insert(0, queue)
        return queue


def check_handles(isolation: Isolation, options: Options) -> None:
    """Explain why `isolation="auto"` reads serially, and refuse what that rules out."""
    if not isolation.handles or not (isolation.serial or isolation.serial_functions):
        return
    cause = kinds.describe_unsafe(*next(iter(isolation.handles.items())))
    fix = (
        "To read in parallel, open it on first use, so that each worker opens its own: set the "
        "attribute to None in __init__ and after any read of your own, and in __getitem__ open it "
        "if it is None. If sharing it is safe, or worker_init_fn reopens it, pass isolation='copy'"
    )
    if isolation.serial and (options.guarded or (options.timeout and isolation.on_consumer)):
        raise ValueError(f"{cause}, so a read cannot be timed out or hedged. {fix}")
    if isolation.serial and options.max_wait:
        raise ValueError(f"{cause}, so max_wait= cannot end a batch during a read. {fix}")
    isolation.precautions.note(cause, f"{cause}, so calls are serial")
    isolation.precautions.warn_once(
        "serial", f"{cause}, so it is used serially, and only while you wait for a batch. {fix}"
    )
    isolation.precautions.issue_warnings()
