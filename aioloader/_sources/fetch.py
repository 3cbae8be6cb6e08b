"""The steps that read a map-style dataset."""

import contextlib
from collections.abc import Coroutine, Mapping, Sequence
from functools import partial
from operator import itemgetter
from time import perf_counter
from types import CoroutineType
from typing import Any

from aioloader._batching import collate
from aioloader._engine.admission import RunsOn
from aioloader._engine.protocols import Step, Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.work import Block, Job, Outcome
from aioloader._options import Options
from aioloader._plan import own_state
from aioloader._rng.contexts import RNG_CONTEXT, RngContext, for_chunk
from aioloader._runners.inline import run_to_end
from aioloader._shape import awaits
from aioloader._stages.map import await_each, refuse_coroutines, run_each
from aioloader._util.seeds import derive
from aioloader._util.sizes import size_of, size_of_all
from aioloader._workers.data import detached
from aioloader._workers.kinds import ATOMS


class _Fetch(Step):
    fetches = True

    def __init__(
        self, dataset: Any, options: Options, queues: Sequence[StageQueue], key: int, name: str
    ) -> None:
        """`queues` has one for each reader, or one for each kind of part that `dataset` has."""
        super().__init__(("fetch",), queues[0])
        self._dataset, self._options, self._queues = dataset, options, queues
        self._key, self.retries = derive(key, name), options.retries
        self.repeats = options.guarded
        self._restored: set[int] = set()

    def queues_for(self, block: Block, slots: Sequence[int]) -> Mapping[StageQueue, Sequence[int]]:
        if block.reader is not None or len(self._queues) == 1:
            return {self._queues[block.reader or 0]: slots}
        by_kind = {queue.runs_on is RunsOn.LOOP: queue for queue in self._queues}
        places: dict[StageQueue, list[int]] = {}
        for slot in slots:
            places.setdefault(by_kind[awaits(self._dataset, block.indices[slot])], []).append(slot)
        return places

    def run(self, job: Job, worker: Worker) -> Outcome:
        block, dataset = job.block, worker.state.dataset
        if block.reader is None:
            return self._fetch(job, worker)
        # Reading may change this dataset's state, so each reader's is kept with its blocks.
        routed = self._options.isolate_rng
        if block.mark.restore is not None and block.reader not in self._restored:
            self._restored.add(block.reader)
            own_state.load_at_rest(dataset, block.mark.restore, routed)
        outcome = self._fetch(job, worker)
        last = self.whole or block.slots[-1] in job.slots[: len(outcome.values)]
        if last or outcome.error is not None:
            block.mark.states.append(own_state.save_at_rest(dataset, routed))
        return outcome

    def _fetch(self, job: Job, worker: Worker) -> Outcome:
        raise NotImplementedError


class FetchStep(_Fetch):
    """A call for each sample. With `batched`, that is `__getitems__` of one index."""

    def __init__(
        self, dataset: Any, options: Options, queues: Sequence[StageQueue], key: int, batched: bool
    ) -> None:
        super().__init__(dataset, options, queues, key, "fetch")
        self._batched = batched

    def _fetch(self, job: Job, worker: Worker) -> Outcome:
        block, state = job.block, worker.state
        dataset, listed = state.dataset, type(state.dataset) in (list, tuple, range)
        if listed and len(job.slots) > 1:
            # None of the user's code runs, so there is nothing to seed or time.
            with contextlib.suppress(LookupError, TypeError):
                values = list(itemgetter(*itemgetter(*job.slots)(block.indices))(dataset))
                if state.isolation.detaches and not ATOMS.issuperset(map(type, values)):
                    values = list(map(detached, values))
                return Outcome(values, size_of_all(values, 0.0))

        routed = self._options.isolate_rng
        context = state.draws or for_chunk(
            self._key, block.positions, job.slots, routed, state.generators
        )
        # A fetch that was given up on must not write into a delivered batch.
        last = len(block.steps) == 1 and not self._options.guarded and state.draws is None
        fetch = partial(_one_of, dataset, block) if self._batched else dataset.__getitem__
        fetch = state.watched(state.isolation.of_dataset, fetch)
        if listed and state.isolation.detaches:
            fetch = partial(_detached_item, dataset)
        return run_each(job, worker, fetch, block.indices, context, last)

    def run_async(self, job: Job, worker: Worker) -> Coroutine[Any, Any, Outcome]:
        block, dataset = job.block, self._dataset
        fetch = partial(_await_one_of, dataset, block) if self._batched else dataset.__getitem__
        return await_each(job, fetch, block.indices, self._key, self._options.isolate_rng)


class FetchBlockStep(_Fetch):
    """One `__getitems__` call.

    A call draws from the stream of its first sample. So a block that was joined from several, by
    timing, is fetched again in its planned parts if its call turns out to draw.
    """

    whole = True

    def __init__(
        self,
        dataset: Any,
        options: Options,
        queues: Sequence[StageQueue],
        key: int,
        planned: int | None,
    ) -> None:
        """`planned` is the size of the parts, where blocks may be joined."""
        super().__init__(dataset, options, queues, key, "batch")
        self._planned = planned

    def _fetch(self, job: Job, worker: Worker) -> Outcome:
        state = worker.state
        fetch = state.watched(state.isolation.of_dataset, state.dataset.__getitems__)
        return run_to_end(self._call, job.block, fetch, False, state.draws)

    def run_async(self, job: Job, worker: Worker) -> Coroutine[Any, Any, Outcome]:
        return self._call(job.block, self._dataset.__getitems__, awaited=True)

    async def _call(
        self, block: Block, fetch: Any, awaited: bool, own: RngContext | None = None
    ) -> Outcome:
        began, count, plan = perf_counter(), len(block.indices), block.mark
        size = self._planned if self._planned and plan.drew else count or 1
        while True:
            parts = []
            for at in range(0, count or 1, size):
                position = block.positions[at] if count else -1
                context = own or RngContext(self._key, position, self._options.isolate_rng)
                RNG_CONTEXT.set(context)
                try:
                    part = fetch(block.indices[at : at + size])
                    parts.append(await part if awaited else part)
                except (StopIteration, StopAsyncIteration) as error:
                    return Outcome((), error=error)
                if context.made:
                    plan.drew.append(True)
            if not (plan.drew and self._planned and size > self._planned):
                samples = parts[0] if len(parts) == 1 else [s for part in parts for s in part]
                return _split(samples, block, perf_counter() - began)
            size = self._planned


class GatherStep(Step):
    """Fetches and collates at once, from a `TensorDataset` or another that `can_gather`."""

    whole = fetches = True

    def __init__(self, queue: StageQueue, collating: collate.CollateStep, ints: bool) -> None:
        """`ints` says that the order can only give plain integers."""
        super().__init__(("fetch",), queue)
        self._collating, self._ints = collating, ints

    def run(self, job: Job, worker: Worker) -> Outcome:
        return self._collating.gather(worker.state.dataset, job.block, self._ints)


def _split(samples: Any, block: Block, seconds: float) -> Outcome:
    if type(samples) is CoroutineType:
        refuse_coroutines([samples])
    listed = isinstance(samples, list | tuple)
    if len(block.steps) == 1 and block.collate is not None:  # it may be a batch already
        if listed and samples and type(samples[0]) is CoroutineType:
            refuse_coroutines(samples)
        return Outcome(samples, size_of_all(samples, seconds) if listed else size_of(samples))
    if not listed or len(samples) != len(block.indices):
        raise TypeError(
            "transform= works on samples, so __getitems__ must return a list with one for each "
            f"index; for {len(block.indices)} indices it returned {samples!r:.80}"
        )
    wanted = set(block.slots)
    values = [sample if slot in wanted else None for slot, sample in enumerate(samples)]
    return Outcome(values, size_of_all(values, seconds))


def _detached_item(dataset: Any, index: Any) -> Any:
    return detached(dataset[index])


def _one_of(dataset: Any, block: Block, index: Any) -> Any:
    block.mark.drew.append(True)
    return _only(dataset.__getitems__([index]))


async def _await_one_of(dataset: Any, block: Block, index: Any) -> Any:
    block.mark.drew.append(True)
    return _only(await dataset.__getitems__([index]))


def _only(samples: Any) -> Any:
    if not isinstance(samples, list | tuple) or len(samples) != 1:
        raise TypeError(
            "on_error needs __getitems__ to return a list with one sample for each index; "
            f"for one index it returned {samples!r:.80}"
        )
    return samples[0]
