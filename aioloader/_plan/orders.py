"""Sources of one rank's units, read a batch at a time on the consumer's thread."""

import collections
import itertools
import operator
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler

from aioloader._options import Options
from aioloader._plan import own_state
from aioloader._plan.cursor import Cursor, Progress, SamplerMark, SourceProgress
from aioloader._plan.permutation import Permutation, SeededSampler
from aioloader._plan.ranks import Facts, check_agreement
from aioloader._plan.sampling import Sampling, gather
from aioloader._rng import generators, torch_draws
from aioloader._rng.contexts import RngContext, routing, run_in
from aioloader._rng.generators import GLOBALS, Kind
from aioloader._util.seeds import derive

_BLOCK = 4096
_SUBSTITUTES = 1024
_HEAD = 16
_NOTHING_TO_REPEAT = "steps= needs another round of the data, and the sampler gives no index"

T = TypeVar("T")


class Taken(NamedTuple):
    units: list[Any]
    sampler: SamplerMark = SamplerMark()


class Units(Protocol):
    cursor: Cursor
    """The cursor that it was opened with, and what opening it drew or saw."""
    substitutes: Sequence[Any]
    """The indices that may replace a failed sample."""
    round_size: int | None
    """The units in one round of the data, once that is known."""
    facts: Facts
    """What the order rests on, and ranks that split it must have alike."""

    def take(self) -> Taken: ...

    def finish(self) -> bool:
        """Return whether the global generators have moved past all that the sampler drew."""


def open_units(sampling: Sampling, options: Options, cursor: Cursor, resumed: bool) -> Units:
    if sampling.iterated:
        return _Iterated(sampling, options, cursor, resumed)
    return _Indexed(sampling, options, cursor)


def unopened(sampling: Sampling, options: Options, cursor: Cursor) -> Cursor:
    """`cursor` with what opening it would start from. Nothing is drawn, and no sampler read."""
    cursor = replace(cursor, unopened=True)
    if sampling.order == "shuffled":
        generator = torch.Generator().set_state(torch.default_generator.get_state())
        return replace(cursor, shuffle_seed=cursor.shuffle_seed or draw_seed(generator))
    if sampling.iterated:
        draws = _global_states() if options.isolate_rng and not sampling.split else {}
        source = SourceProgress(sampler=SamplerMark(sampling.sampler_state()))
        return replace(cursor, draws=draws, progress=Progress(source))
    return cursor


class _Indexed:
    """An order that is a function of the position, so nothing has to be replayed."""

    def __init__(self, sampling: Sampling, options: Options, cursor: Cursor) -> None:
        self._length = length = len(sampling.source)
        self._order, self._endless, self._size = sampling.order, sampling.endless, sampling.block
        self._seed = getattr(sampling.source, "seed", options.seed or 0)
        self.substitutes: Sequence[Any] = range(length)
        self.round_size: int | None = length
        self.facts: Facts = {}
        if sampling.order == "permuted":
            self.facts = {"seed": self._seed, "epoch": cursor.epoch, "length": length}
            check_agreement(gather(sampling, self.facts))
        elif sampling.order == "shuffled" and (cursor.shuffle_seed is None or cursor.unopened):
            drawn = draw_seed(None)
            cursor = replace(cursor, shuffle_seed=cursor.shuffle_seed or drawn)
        self.cursor = replace(cursor, unopened=False)
        self._round, self._table = 0, self._table_of(0)
        first, stride = cursor.start + (sampling.rank if sampling.split else 0), sampling.stride
        end = first + sampling.units_of(max(0, length - cursor.start)) * stride
        if sampling.endless and not length:
            raise ValueError(_NOTHING_TO_REPEAT)
        positions = range(first, sys.maxsize if sampling.endless else end, stride)
        self._more = self._blocks(positions[cursor.progress.source.anchor :])
        self._indices, self._taken = list[int](), 0

    def _table_of(self, round: int) -> Any:
        length, seed = self._length, self.cursor.shuffle_seed
        if self._order == "permuted":
            return Permutation(length, self._seed, self.cursor.epoch, round)
        if seed is None:
            return None
        generator = torch.Generator().manual_seed(derive(seed, round) if round else seed)
        # The same permutation as in int64, in half the memory.
        dtype = torch.int32 if length < 2**31 else torch.int64
        return torch.randperm(length, generator=generator, dtype=dtype, device="cpu").numpy()

    def _blocks(self, positions: range) -> Iterator[list[int]]:
        length = self._length
        while part := positions[:_BLOCK]:
            if self._endless:
                round = part.start // length
                part = range(part.start, min(part.stop, (round + 1) * length), part.step)
                if round != self._round:
                    self._round, self._table = round, self._table_of(round)
            positions = positions[len(part) :]
            block = np.arange(part.start, part.stop, part.step) % length  # pads from the top
            yield (block if self._table is None else self._table[block]).tolist()

    def take(self) -> Taken:
        while len(self._indices) - self._taken < self._size and (more := next(self._more, None)):
            self._indices, self._taken = self._indices[self._taken :] + more, 0
        first, self._taken = self._taken, self._taken + self._size
        return Taken(self._indices[first : self._taken])

    def finish(self) -> bool:
        self._table = None
        return True


def _global_states() -> dict[str, Any]:
    return {kind: generators.dump(shared) for kind, shared in GLOBALS.items()}


class _BorrowedGlobals(RngContext):
    """Lets a sampler go on from the global generators without racing the trainer for them.

    The look-ahead reads a sampler at times that depend on speed. So it draws from copies, and
    their state is handed back, at fixed points, wherever the trainer has not drawn meanwhile.
    """

    __slots__ = ("_draws", "_lent")
    imitates = True

    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor.key)
        self._draws = cursor.draws
        self._lent = _global_states()

    @property
    def as_saved(self) -> bool:
        """Whether the global generators stand where the cursor's copies of them begin."""
        return all(self._lent[kind] == state for kind, state in self._draws.items())

    def create(self, kind: Kind, salt: str) -> Any:
        if salt or kind not in GLOBALS:
            return super().create(kind, salt)
        return generators.revive(kind, self._draws.setdefault(kind, self._lent[kind]))

    def hand_back(self, write: bool) -> bool:
        """Return False if the trainer's own draws stood in the way."""
        complete = True
        for kind, shared in GLOBALS.items():
            if self.made and kind in self.made:
                state = generators.dump(self.made[kind])
                if write and generators.dump(shared) == self._lent[kind]:
                    generators.load(shared, state)
                elif state != self._lent[kind]:
                    complete = False
                self._lent[kind] = state
        return complete


class _Iterated:
    """Any other sampler. To resume, it is given its own state back, or else replayed."""

    def __init__(self, sampling: Sampling, options: Options, cursor: Cursor, resumed: bool) -> None:
        self._sampling = sampling
        state = sampling.sampler_state()
        self._stateful = state is not None
        self._pull_size = sampling.block * sampling.stride
        self._context = self._context_for(options, cursor)
        self._iterator: Any = None
        self._unmarked = 0
        """Units that were read ahead of the iterator's state, which does not describe them."""
        self._ahead: collections.deque[Taken] = collections.deque()
        self.substitutes: Sequence[Any] = ()
        self.round_size: int | None = None

        progress = cursor.progress.source
        mark = progress.sampler
        if not resumed:
            mark = SamplerMark(state)
            cursor = replace(cursor, progress=Progress(SourceProgress(sampler=mark)))
        elif self._stateful:
            own_state.load(sampling.stateful, mark.state)
        used = cursor.start + progress.anchor * sampling.stride
        borrowed = self._context if isinstance(self._context, _BorrowedGlobals) else None
        opening = not resumed or (cursor.unopened and bool(borrowed and borrowed.as_saved))
        self._units = self._open(mark if self._stateful else SamplerMark())
        first = self._pull()
        if self._stateful and not used and not first.units:
            # A state saved at the end of an epoch leaves some samplers with nothing to give.
            self._units = self._open(SamplerMark())
            first = self._pull()
        if borrowed is not None:
            borrowed.hand_back(write=opening)
            if cursor.apart:
                self._context = RngContext(derive(cursor.key, "sampler"))
        self._ahead.append(first)
        head = first.units
        if not self._stateful:
            head = self._read_head(options, cursor)
            cursor = self._go_to(used, head, cursor)
        self.cursor = replace(cursor, unopened=False)
        self.facts: Facts = {"sampler's first indices": _checksum(head[:_HEAD])}
        check_agreement(gather(sampling, self.facts))

    def _context_for(self, options: Options, cursor: Cursor) -> RngContext | None:
        if not options.isolate_rng:
            return None
        if options.seed is not None or self._sampling.split:
            return RngContext(derive(options.seed or 0, cursor.epoch, "sampler"))
        return routing() or _BorrowedGlobals(cursor)

    def _open(self, mark: SamplerMark) -> Iterator[Any]:
        if mark.exhausted:
            return iter(())
        units = self._draw(self._begin)
        if mark.iterator is not None:
            self._draw(lambda: own_state.load(self._iterator, mark.iterator))
        return self._in_rounds(units) if self._sampling.endless else units

    def _begin(self) -> Iterator[Any]:
        """Call `iter(source)` once only. Some samplers are their own iterator, and start again."""
        iterator = iter(self._sampling.source)
        own = iterator is not self._sampling.source and own_state.is_stateful(iterator)
        self._iterator = iterator if own and self._sampling.saves else None
        return map(next, itertools.repeat(iterator))

    def _in_rounds(self, units: Iterator[Any]) -> Iterator[Any]:
        sampling, empty = self._sampling, 0
        for round in itertools.count(1):
            count = 0
            for unit in units:
                count += 1
                yield unit
            self.round_size = max(count, self.round_size or 0)
            if (empty := 0 if count else empty + 1) > 2:
                raise ValueError(_NOTHING_TO_REPEAT)
            # A sampler that shuffles by its epoch would otherwise repeat its order.
            epoch = None if self._stateful else sampling.told_epoch
            try:
                if epoch is not None:
                    sampling.set_epoch(derive(epoch, round) >> 33)
                units = self._begin()
                if epoch is not None:
                    units = itertools.chain(list(itertools.islice(units, 1)), units)
            finally:
                if epoch is not None:
                    sampling.set_epoch(epoch)

    def _read_head(self, options: Options, cursor: Cursor) -> list[Any]:
        """Read as many units as a replay is checked by, and gather substitutes."""
        source = self._sampling.source
        whole = type(source) in (RandomSampler, DistributedSampler, SeededSampler)
        wanted = _SUBSTITUTES if options.on_error == "replace" and not whole else 0
        head = list(self._ahead[0].units)
        while len(head) < max(wanted, cursor.head[0] if cursor.head else 0):
            self._ahead.append(taken := self._pull())
            head += taken.units
            if len(taken.units) < self._pull_size:
                break
        if whole:
            distributed = isinstance(source, DistributedSampler)
            self.substitutes = range(len(source.dataset if distributed else source.data_source))
        elif self._sampling.order == "batch_sampler":
            self.substitutes = [index for batch in head[:wanted] for index in batch]
        else:
            # Only what the sampler itself yields: the rest may be held out for validation.
            self.substitutes = head[:wanted]
        return head

    def _go_to(self, used: int, head: list[Any], cursor: Cursor) -> Cursor:
        """Pass over `used` units. Return `cursor` with what a later replay is checked by."""
        count = cursor.head[0] if cursor.head else min(len(self._ahead[0].units), _HEAD)
        seen, mark = [count, _checksum(head[:count])], cursor.progress.source.sampler
        if cursor.head not in (None, seen):
            if mark.iterator is None:
                raise RuntimeError(
                    "cannot resume: the sampler does not repeat the order that it had when the "
                    "state was saved. Seed it, or give it state_dict() and load_state_dict()"
                )
            self._ahead.clear()
            self._units = self._open(mark)
            return cursor
        if used:
            self._ahead.clear()
            self._unmarked = len(head) - used
            self._units = itertools.islice(itertools.chain(head, self._units), used, None)
        return replace(cursor, head=seen)

    def _draw(self, action: Callable[[], T]) -> T:
        if self._context is None:
            return action()
        with torch_draws.switched_on():
            return run_in(self._context, action)

    def _pull(self) -> Taken:
        return self._draw(self._read)

    def _read(self) -> Taken:
        units = itertools.islice(self._units, self._pull_size)
        lists = self._sampling.order == "batch_sampler"
        pulled = [list(batch) for batch in units] if lists else list(units)  # it may reuse its list
        self._unmarked -= len(pulled)
        marks = self._iterator is not None and self._unmarked <= 0
        iterator = own_state.save(self._iterator) if marks else None
        exhausted = self._stateful and len(pulled) < self._pull_size
        state = self._sampling.sampler_state() if self._stateful else None
        return Taken(pulled, SamplerMark(state, iterator, exhausted))

    def take(self) -> Taken:
        taken = self._ahead.popleft() if self._ahead else self._pull()
        sampling = self._sampling
        if not sampling.split:
            return taken
        whole = len(taken.units) - len(taken.units) % sampling.world
        mine, rest = taken.units[sampling.rank : whole : sampling.world], taken.units[whole:]
        if rest and (sampling.pads or (not sampling.even and sampling.rank < len(rest))):
            mine.append(rest[sampling.rank % len(rest)])
        return taken._replace(units=mine)

    def finish(self) -> bool:
        if not isinstance(self._context, _BorrowedGlobals):
            return True
        # How far an endless sampler was read ahead depends on timing.
        return not self._sampling.endless and self._context.hand_back(write=True)


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw a seed as DataLoader and RandomSampler do."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item())


def _checksum(units: Sequence[Any]) -> int:
    def plain(unit: Any) -> Any:
        if isinstance(unit, list | tuple):
            return [plain(part) for part in unit]
        try:
            return operator.index(unit)
        except TypeError:
            return str(unit) if isinstance(unit, str) else None

    return zlib.crc32(ascii(plain(list(units))).encode())
