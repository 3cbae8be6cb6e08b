"""`Stage(fn, batch=N)`: one window makes groups, a step calls `fn`, and another window splits them.

An output may depend on its whole group, so a resume calls `fn` on the same group again.
"""

import functools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, replace
from typing import Any

from aioloader._batching.by_count import CountBatcher
from aioloader._engine.protocols import Item, Step, Window, Worker
from aioloader._engine.work import Action, Block, Fault, Job, Outcome, Route
from aioloader._options import Options
from aioloader._plan.held import Fetched, Group, Origin
from aioloader._stages.chain import Chain, Function, Ordered, OrderedStage
from aioloader._util.seeds import derive


def with_group_windows(chain: Chain) -> Chain:
    """`chain`, with the two windows around each function that takes a list."""
    stages: list[Function | Ordered] = []
    for stage in chain:
        if isinstance(stage, Function) and stage.settings.batch:
            grouping = Ordered(f"{stage.name} (grouping)", _Grouping(stage.settings.batch))
            stages += [grouping, stage, Ordered(stage.name, _Splitting(stage.name))]
        else:
            stages.append(stage)
    return tuple(stages)


@dataclass(frozen=True)
class _Grouping(OrderedStage):
    keeps_count = True

    count: int

    def open(self, seed: int) -> Window:
        return _Grouper(self.count)

    def __repr__(self) -> str:
        return f"groups of {self.count}"


@dataclass(frozen=True)
class _Splitting(OrderedStage):
    keeps_count = True

    name: str

    def open(self, seed: int) -> Window:
        return _Splitter(self.name)

    def __repr__(self) -> str:
        return "their results"


class _Grouper(CountBatcher):
    metered, keeps_order = False, True
    if_too_large = "Give the stage a smaller batch="

    def __init__(self, count: int) -> None:
        super().__init__(count, False, None)

    def put(self, item: Item) -> None:
        super().put(item)
        self.size += item.size

    def take(self, flush: bool) -> Item | None:
        if (taken := super().take(flush)) is None:
            return None
        self.size = sum([item.size for item in self._items])
        return _as_one([item.key for item in taken.value], dict(enumerate(taken.value)))

    def needs(self, saved: Any, wanted: set[Any]) -> set[Any]:
        return set(saved).union(*wanted)

    def restore(self, saved: Any, wanted: set[Any], found: dict[Any, Item]) -> Iterator[Item]:
        for group in wanted:
            if items := {place: found[key] for place, key in enumerate(group) if key in found}:
                yield _as_one([found[key].key if key in found else key for key in group], items)
        yield from super().restore(saved, wanted, found)


def _as_one(keys: list[Any], items: dict[int, Item]) -> Item:
    """Make one item of a group. `items` are by place in `keys`, and a resume may lack some."""
    group, (first, *_) = Group(keys), items.values()
    group.members = [(place, item.position, item.origin) for place, item in items.items()]
    indices = [item.origin.index for item in items.values()]
    origin = Origin(Fetched([first.position], [indices], reader=first.origin.fetched.reader), 0)
    size = sum([item.size for item in items.values()])
    return Item([item.value for item in items.values()], group, first.position, origin, size, None)


@dataclass(frozen=True, slots=True)
class _Dropped:
    """Stands among a group's results for a sample that failed when it was tried alone."""

    error: BaseException


class _Splitter(Window):
    """Gives out a group's results one by one. A result's key is `(group, place in the group)`."""

    metered = False

    def __init__(self, name: str) -> None:
        self._name = name
        self._outputs: deque[Item] = deque()
        self._keys: list[Any] = []

    def put(self, item: Item) -> None:
        self._hold(self._split(item))

    def _hold(self, outputs: list[Item]) -> None:
        self._outputs, self._keys = deque(outputs), [output.key for output in outputs]

    def _split(self, item: Item) -> list[Item]:
        group, members = item.key, item.key.members
        _check_results(item.value, len(members))
        size = item.size / len(members)
        return [
            Item(value, (group, place), position, origin, size, None)
            for value, (place, position, origin) in zip(item.value, members, strict=True)
        ]

    def take(self, flush: bool) -> Item | Fault | None:
        if not self._outputs:
            return None
        output = self._outputs.popleft()
        if type(output.value) is not _Dropped:
            return output
        indices, reader = [output.origin.index], output.origin.fetched.reader
        return Fault(output.value.error, Action.DROP, self._name, indices, False, reader)

    def snapshot(self) -> Any:
        return functools.partial(_last, self._keys, len(self._outputs))

    joined = staticmethod(CountBatcher.joined)

    def needs(self, saved: Any, wanted: set[Any]) -> set[Any]:
        return {group for group, _ in (*saved, *wanted)}

    def restore(self, saved: Any, wanted: set[Any], found: dict[Any, Item]) -> Iterator[Item]:
        made = {output.key: output for item in found.values() for output in self._split(item)}
        self._hold([made[key] for key in saved if key in made])
        return (made[key] for key in wanted & made.keys() if type(made[key].value) is not _Dropped)


def _last(keys: list[Any], count: int) -> list[Any]:
    return keys[len(keys) - count :]


def _check_results(results: Any, count: int) -> None:
    listed = isinstance(results, Sized) and not isinstance(results, Mapping | Set | str | bytes)
    if not listed or len(results) != count:
        got = f"{len(results)}" if listed else f"a {type(results).__name__}"
        raise TypeError(
            f"a Stage with batch= must return a list with one result for each sample, and for "
            f'{count} it returned {got}. Of a tokeniser\'s output, return the "input_ids"; to '
            "leave samples out, follow it with a generator stage"
        )


class GroupStep(Step):
    """Runs a function's step on groups. Where `on_error` applies, only the bad samples fail."""

    def __init__(self, step: Step, options: Options) -> None:
        super().__init__(step.names, step.queue)
        self._step, self._options, self.retries = step, options, step.retries

    def run(self, job: Job, worker: Worker) -> Outcome:
        outcome = self._step.run(job, worker)
        if not self._divides(job, outcome):
            return outcome
        singles = [self._step.run(each, worker) for each in self._one_by_one(job, outcome)]
        return self._merged(outcome, singles)

    async def run_async(self, job: Job, worker: Worker) -> Outcome:
        outcome = await self._step.run_async(job, worker)
        if not self._divides(job, outcome):
            return outcome
        singles = [
            await self._step.run_async(one, worker) for one in self._one_by_one(job, outcome)
        ]
        return self._merged(outcome, singles)

    def _divides(self, job: Job, outcome: Outcome) -> bool:
        return job.attempt >= self.retries and self._is_skipped(outcome)

    def _is_skipped(self, outcome: Outcome) -> bool:
        if outcome.error is None or outcome.fatal:
            return False
        return self._options.on_error != "raise" and self._options.catches(outcome.error)

    def _one_by_one(self, job: Job, outcome: Outcome) -> list[Job]:
        """A job for each sample of the group that failed, as a list of one."""
        slot = job.slots[len(outcome.values)]
        groups, position = (
            [[sample] for sample in job.block.values[slot]],
            job.block.positions[slot],
        )
        positions = [derive(position, "alone", place) for place in range(len(groups))]
        route = Route(job.block.segment, (self._step,))
        block = Block(job.block.number, route, job.block.indices[slot], positions, values=groups)
        return [Job(block, 0, self._step, [place], job.queue) for place in block.slots]

    def _merged(self, outcome: Outcome, singles: Sequence[Outcome]) -> Outcome:
        results: list[Any] = []
        for single in singles:
            if single.error is None:
                _check_results(single.values[0], 1)
                results += list(single.values[0])
            elif self._is_skipped(single):
                results.append(_Dropped(single.error))
            else:
                return replace(outcome, error=single.error, fatal=single.fatal)
        size = outcome.size + sum([single.size for single in singles])
        return Outcome([*outcome.values, results], size)
