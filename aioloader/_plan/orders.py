"""Sources of one rank's units, read a batch at a time on the consumer's thread."""

import collections
import copy
import itertools
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler

from aioloader._isolation import generators, torch_draws
from aioloader._isolation.generators import GLOBALS, Kind
from aioloader._isolation.rng_context import RNG_CONTEXT, RngContext, routing
from aioloader._options import Options
from aioloader._plan.cursor import Cursor
from aioloader._plan.permutation import Permutation, SeededSampler
from aioloader._plan.sampling import Sampling, check_agreement
from aioloader._seeds import derive

_BLOCK = 2048
_SUBSTITUTES = 1024
_HEAD = 16


class Taken(NamedTuple):
    units: list[Any]
    sampler_state: Any = None
    exhausted: bool = False


class Units(Protocol):
    substitutes: Sequence[Any]
    """The indices that may replace a failed sample."""

    def take(self) -> Taken: ...

    def finish(self) -> bool:
        """Return whether the global generators have moved past all that the sampler drew."""


def open_units(sampling: Sampling, options: Options, cursor: Cursor, resumed: bool) -> Units:
    if sampling.order in ("sampler", "batch_sampler"):
        return _Iterated(sampling, options, cursor, resumed)
    return _Indexed(sampling, options, cursor)


class _Indexed:
    """An order that is a function of the position, so nothing has to be replayed."""

    def __init__(self, sampling: Sampling, options: Options, cursor: Cursor) -> None:
        self._length = length = len(sampling.source)
        self._size = sampling.batch_size or 1
        self.substitutes: Sequence[Any] = range(length)
        self._table: Any = None
        if sampling.order == "permuted":
            seed = getattr(sampling.source, "seed", options.seed or 0)
            self._table = Permutation(length, seed, cursor.epoch)
            check_agreement(sampling, {"seed": seed, "epoch": cursor.epoch, "length": length})
        elif sampling.order == "shuffled":
            if cursor.shuffle_seed is None:
                cursor.shuffle_seed = draw_seed(None)
            generator = torch.Generator().manual_seed(cursor.shuffle_seed)
            # The same permutation as in int64, in half the memory.
            dtype = torch.int32 if length < 2**31 else torch.int64
            order = torch.randperm(length, generator=generator, dtype=dtype, device="cpu")
            self._table = order.numpy()
        first = cursor.start + (sampling.rank if sampling.split else 0)
        count = sampling.share(max(0, length - cursor.start))
        positions = range(first, first + count * sampling.stride, sampling.stride)
        self._indices = itertools.chain.from_iterable(self._blocks(positions[cursor.anchor :]))

    def _blocks(self, positions: range) -> Iterator[list[int]]:
        for first in range(0, len(positions), _BLOCK):
            part = positions[first : first + _BLOCK]
            block = np.arange(part.start, part.stop, part.step) % self._length  # pads from the top
            yield (block if self._table is None else self._table[block]).tolist()

    def take(self) -> Taken:
        return Taken(list(itertools.islice(self._indices, self._size)))

    def finish(self) -> bool:
        self._table = None
        return True


class _BorrowedGlobals(RngContext):
    """Lets a sampler go on from the global generators without racing the trainer for them.

    The look-ahead reads a sampler at times that depend on speed. So it draws from copies, and
    their state is handed back, at fixed points, wherever the trainer has not drawn meanwhile.
    """

    __slots__ = ("_cursor", "_lent")
    imitates = True

    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor.key)
        self._cursor = cursor
        self._lent = {kind: generators.dump(shared) for kind, shared in GLOBALS.items()}

    def create(self, kind: Kind, salt: str) -> Any:
        if salt or kind not in GLOBALS:
            return super().create(kind, salt)
        return generators.revive(kind, self._cursor.draws.setdefault(kind, self._lent[kind]))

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
        self._stateful = sampling.stateful is not None
        self._pull_size = (sampling.batch_size or 1) * sampling.stride
        self._context = self._context_for(options, cursor)
        if not resumed:
            cursor.sampler_state = sampling.sampler_state()
        elif self._stateful:
            sampling.stateful.load_state_dict(copy.deepcopy(cursor.sampler_state))
        self._units = self._draw(lambda: iter(()) if cursor.exhausted else _once(sampling.source))
        self._ahead: collections.deque[Taken] = collections.deque()
        self.substitutes: Sequence[Any] = ()

        used = cursor.start + cursor.anchor * sampling.stride
        first = self._pull()
        if self._stateful and not used and not first.units:
            # A state saved at the end of an epoch leaves some samplers with nothing to give.
            self._units = self._draw(lambda: _once(sampling.source))
            first = self._pull()
        if isinstance(self._context, _BorrowedGlobals):
            self._context.hand_back(write=not resumed)
            if cursor.apart:
                self._context = RngContext(derive(cursor.key, "sampler"))
        head = first.units
        if self._stateful:
            self._ahead.append(first)
        else:
            head = self._look_at_head(head, options, cursor)
            self._units = itertools.islice(itertools.chain(head, self._units), used, None)
        check_agreement(sampling, {"sampler's first indices": _checksum(head[:_HEAD])})

    def _context_for(self, options: Options, cursor: Cursor) -> RngContext | None:
        if not options.isolate_rng:
            return None
        if options.seed is not None or self._sampling.split:
            return RngContext(derive(options.seed or 0, cursor.epoch, "sampler"))
        return routing() or _BorrowedGlobals(cursor)

    def _look_at_head(self, head: list[Any], options: Options, cursor: Cursor) -> list[Any]:
        """Check that a replay starts as the saved pass did, and gather substitutes."""
        source = self._sampling.source
        whole = type(source) in (RandomSampler, DistributedSampler, SeededSampler)
        wanted = _SUBSTITUTES if options.on_error == "replace" and not whole else 0
        count = cursor.head[0] if cursor.head else min(len(head), _HEAD)
        missing = max(wanted, count) - len(head)
        if missing > 0:
            head = head + self._draw(lambda: list(itertools.islice(self._units, missing)))
        if cursor.head not in (None, [count, _checksum(head[:count])]):
            raise RuntimeError(
                "cannot resume: the sampler does not repeat the order that it had when the state "
                "was saved. Seed it, or give it state_dict() and load_state_dict()"
            )
        cursor.head = [count, _checksum(head[:count])]
        if whole:
            self.substitutes = range(len(getattr(source, "data_source", None) or source.dataset))
        elif self._sampling.order == "batch_sampler":
            self.substitutes = [index for batch in head[:wanted] for index in batch]
        else:
            # Only what the sampler itself yields: the rest may be held out for validation.
            self.substitutes = head[:wanted]
        return head

    def _draw(self, action: Callable[[], Any]) -> Any:
        if self._context is None:
            return action()
        token = RNG_CONTEXT.set(self._context)
        try:
            with torch_draws.switched_on():
                return action()
        finally:
            RNG_CONTEXT.reset(token)

    def _pull(self) -> Taken:
        units = itertools.islice(self._units, self._pull_size)
        if self._sampling.order == "batch_sampler":
            pulled = self._draw(lambda: [list(batch) for batch in units])  # it may reuse its list
        else:
            pulled = self._draw(lambda: list(units))
        if not self._stateful:
            return Taken(pulled)
        return Taken(
            pulled, self._draw(self._sampling.sampler_state), len(pulled) < self._pull_size
        )

    def take(self) -> Taken:
        taken = self._ahead.popleft() if self._ahead else self._pull()
        sampling = self._sampling
        if not sampling.split:
            return taken
        whole = len(taken.units) - len(taken.units) % sampling.world
        mine, rest = taken.units[sampling.rank : whole : sampling.world], taken.units[whole:]
        if rest and not sampling.drop_last:
            mine.append(rest[sampling.rank % len(rest)])
        return taken._replace(units=mine)

    def finish(self) -> bool:
        return not isinstance(self._context, _BorrowedGlobals) or self._context.hand_back(
            write=True
        )


def _once(source: Any) -> Iterator[Any]:
    """Call `iter(source)` once only. Some samplers are their own iterator, and start again."""
    return map(next, itertools.repeat(iter(source)))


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
