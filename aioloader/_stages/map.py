"""Stages that give one sample for each: plain functions, `async def`, and those on an executor."""

from collections.abc import Callable, Coroutine, Sequence
from time import perf_counter
from types import CoroutineType
from typing import Any

from aioloader._batching.collate import CollateStep
from aioloader._engine.protocols import Step, Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.work import Job, Outcome
from aioloader._rng.contexts import RNG_CONTEXT, RngContext, for_chunk
from aioloader._runners.executors import Remote
from aioloader._stages.chain import Function
from aioloader._util.seeds import derive
from aioloader._util.sizes import size_of, size_of_all

_OUTLIER_SECONDS = 2e-4
_BUNDLED_BYTES = 1 << 18
_OVERRUN = 3
"""A chunk that takes this many times its target gives the rest of its samples back."""


def key_of(function: Function, key: int) -> int:
    return (
        derive(key, "transform", function.number) if function.number else derive(key, "transform")
    )


def run_each(
    job: Job,
    worker: Worker,
    function: Callable[[Any], Any],
    inputs: Sequence[Any],
    context: RngContext,
    last: bool,
) -> Outcome:
    """Call `function` for each slot, with that sample's draws. `last`: collating comes next."""
    block, queue = job.block, job.queue
    positions, collate = block.positions, block.collate
    rows = collate.rows_for(block) if last and isinstance(collate, CollateStep) else None
    values: list[Any] = []
    slow: list[tuple[float, int]] = []
    append, clock, outlier, failure = values.append, perf_counter, _OUTLIER_SECONDS, None
    began = before = clock()
    expected = (queue.learnt.cost or 0.0) * len(job.slots)
    allowed = _OVERRUN * max(queue.chunk_seconds, expected) if queue.chunk_seconds else None
    per_sample = not context.imitates
    RNG_CONTEXT.set(context)
    try:
        for slot in job.slots:
            if per_sample:
                context.position = positions[slot]
                context.made = None
            if rows is None:
                append(function(inputs[slot]))
            else:
                append(rows.place(slot, function(inputs[slot])))
            now = clock()
            if now - before > outlier:
                slow.append((now - before, slot))
                if (allowed and now > began + allowed) or worker.stopping:
                    break
            before = now
    except BaseException as error:
        failure = error
    if values and type(values[0]) is CoroutineType:
        refuse_coroutines(values)
    size = size_of(values[0]) if len(values) == 1 else size_of_all(values, before - began)
    try:
        return Outcome(values, size, failure, slow=slow)
    finally:
        del failure  # its traceback holds this frame


async def await_each(
    job: Job, function: Callable[[Any], Any], inputs: Sequence[Any], key: int, routed: bool
) -> Outcome:
    """Like `run_each`. Each sample has a context of its own, which its own tasks may keep."""
    positions, values = job.block.positions, []
    slow: list[tuple[float, int]] = []
    size, before = 0.0, perf_counter()
    try:
        for slot in job.slots:
            RNG_CONTEXT.set(RngContext(key, positions[slot], routed))
            values.append(await function(inputs[slot]))
            size += (own := size_of(values[-1]))
            now = perf_counter()
            slow.append((now - before, slot))
            before = now
            if own > _BUNDLED_BYTES:
                break  # so that the scheduler learns of it before another is fetched
    except GeneratorExit:
        raise
    except BaseException as error:
        return Outcome(values, size, error)
    return Outcome(values, size, slow=slow)


def refuse_coroutines(values: list[Any]) -> None:
    for value in values:
        if type(value) is CoroutineType:
            value.close()
    raise TypeError(
        "a plain function returned a coroutine. A dataset that wraps an async dataset needs an "
        "`async def __getitem__` of its own, which awaits the inner one, and a stage must itself "
        "be `async def`, or a functools.partial of one"
    )


class _Fused:
    """Neighbouring functions as one, each with its own draws and its own time."""

    def __init__(self, functions: list[Any], keys: list[int], context: RngContext) -> None:
        self._stages = list(zip(range(len(keys)), functions, keys, strict=True))
        self._context = context
        self.seconds = [0.0] * len(keys)
        self.failed = 0

    def __call__(self, value: Any) -> Any:
        context, seconds, before = self._context, self.seconds, perf_counter()
        number = 0
        try:
            for number, function, context.key in self._stages:
                context.made = None
                value = function(value)
                if type(value) is CoroutineType:
                    refuse_coroutines([value])
                now = perf_counter()
                seconds[number] += now - before
                before = now
        except BaseException:
            self.failed = number
            raise
        return value


class MapStep(Step):
    def __init__(self, group: Sequence[Function], queue: StageQueue, key: int, routed: bool):
        super().__init__(tuple(function.name for function in group), queue)
        self.retries = group[0].settings.retries
        self._numbers = [function.number for function in group]
        self._keys, self._routed = [key_of(function, key) for function in group], routed

    def run(self, job: Job, worker: Worker) -> Outcome:
        block = job.block
        functions = [worker.state.stage(number) for number in self._numbers]
        context = for_chunk(
            self._keys[0], block.positions, job.slots, self._routed, worker.state.generators
        )
        last = job.at == len(block.steps) - 1
        if len(functions) == 1:
            return run_each(job, worker, functions[0], block.values, context, last)
        fused = _Fused(functions, self._keys, context)
        outcome = run_each(job, worker, fused, block.values, context, last)
        return outcome.of_stages(fused.seconds, self.names[fused.failed])


class AsyncMapStep(MapStep):
    def run_async(self, job: Job, worker: Worker) -> Coroutine[Any, Any, Outcome]:
        function = worker.state.functions[self._numbers[0]]
        return await_each(job, function, job.block.values, self._keys[0], self._routed)


class RemoteMapStep(Step):
    def __init__(self, function: Function, queue: StageQueue, key: int, remote: Remote) -> None:
        super().__init__((function.name,), queue)
        self.retries = function.settings.retries
        self._number, self._key, self._remote = function.number, key_of(function, key), remote

    def run(self, job: Job, worker: Worker) -> Outcome:
        samples = [job.block.values[slot] for slot in job.slots]
        positions = [job.block.positions[slot] for slot in job.slots]
        function = worker.state.functions[self._number]
        try:
            future = self._remote.submit(function, samples, self._key, positions)
            values, error, seconds = self._remote.unpack(worker.wait(future))
        except Exception as broken:
            # The executor failed, not a sample, so on_error must not hide it.
            broken.add_note(f"aioloader: raised by the executor of the {self.name} stage")
            return Outcome((), error=broken, fatal=True)
        return Outcome(values, size_of_all(values, seconds), error, computed=seconds)
