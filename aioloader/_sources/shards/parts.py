"""What the reader of a sharded dataset needs of its parts, and any other dataset as such a part."""

import asyncio
import contextlib
import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from aioloader._compat import thread_state
from aioloader._plan.permutation import Permutation
from aioloader._plan.pieces import INDEXED, Address, Piece
from aioloader._rng import torch_draws
from aioloader._rng.contexts import RNG_CONTEXT, RngContext
from aioloader._shape import awaits, by_batch_only
from aioloader._sources.refills import Refills
from aioloader._sources.shards.background import Background, Stopped
from aioloader._util.digests import digest
from aioloader._util.seeds import derive
from aioloader._workers.data import detached

Record = tuple[int, int, int, Any]
"""A record's number, its start and end offsets where those help to find it, and its value."""

_INDEXED_TOGETHER = 256
_END: Any = object()


class Changed(RuntimeError):
    """The data is not what it was. It ends the pass, whatever `on_error` says."""


class Broken:
    """Stands for the value of a record that cannot be read. The next record may be sound."""

    def __init__(self, error: Exception, skippable: bool = True) -> None:
        self._errors, self.skippable = [error], skippable

    def take_error(self) -> Exception:
        """Hand the error over. Once raised, it would keep the consumer's iterator alive."""
        return self._errors.pop()


class Setting(NamedTuple):
    """What a part is read with in one pass."""

    number: int
    seed: int
    shuffled: bool
    routed: bool
    most_bytes: float
    """The memory that downloads ahead of the reader may take."""
    background: Background
    label: str = ""
    """What messages call the part."""

    def draws(self, piece: Piece) -> RngContext:
        """The generators for user code that reads a file. They are the same at each reading."""
        return RngContext(derive(self.seed, piece.round, "reading"), piece.file, self.routed)


class Reading(ABC):
    """One piece being read."""

    name: str
    stamp: int | None = None
    """Identifies the file's version. It is set before the first record comes."""

    @abstractmethod
    def records(self) -> Generator[Record, None, None]:
        """Yield the piece's records. An exception ends the piece."""

    def check(self) -> None:  # noqa: B027
        """Raise `Changed` now if the piece's stamp is outdated, where that is quick to tell."""

    def is_at_fault(self, error: Exception) -> bool:
        """Whether `records` raised because the data is bad, so `on_error` may skip the rest."""
        return False

    def close(self) -> None:  # noqa: B027
        """Cancel any downloads that were begun ahead."""


class Part(ABC):
    lanes = 1
    """How many pieces are drawn from at once."""
    ahead = 0
    """How many further pieces are opened before their turn."""
    batch = 0
    """If this is set, a record holds a `Chunk` of rows, and a sample is this many rows."""

    @abstractmethod
    def open(self, piece: Piece, only: Sequence[Address] | None) -> Reading:
        """Begin to read `piece`, without waiting. `only` lists, in order, the records wanted."""


def selected(
    records: Iterable[Record], piece: Piece, only: Sequence[Address] | None
) -> Iterator[Record]:
    """The wanted ones of `records`, which begin at or before the first of them."""
    if only is None:
        first, (residue, modulus) = piece.number, piece.turns()
        yield from (r for r in records if r[0] >= first and r[0] % modulus == residue)
        return
    numbers = {address.number for address in only}
    yield from itertools.islice((r for r in records if r[0] in numbers), len(numbers))


def numbered(begin: Callable[[], Iterable[Any]], context: RngContext) -> Iterator[Record]:
    """Make records of what users' code yields, with its draws sent to `context`."""
    items, refills = None, Refills()
    for number in itertools.count():
        before = RNG_CONTEXT.set(context)
        try:
            items = iter(begin()) if items is None else items
            item = next(items, _END)
        finally:
            RNG_CONTEXT.reset(before)
        if item is _END:
            return
        yield number, 0, 0, refills.keep(item) if refills.active else item


class Fetch(NamedTuple):
    """Stands for a map-style part's sample, which a later step fetches beside others."""

    part: int
    key: int
    awaited: bool

    def of(self, dataset: Any) -> Any:
        if by_batch_only(dataset):
            return dataset.__getitems__([self.key])[0]
        return detached(dataset[self.key]) if type(dataset) in (list, tuple) else dataset[self.key]

    async def awaited_of(self, dataset: Any) -> Any:
        if by_batch_only(dataset):
            return (await dataset.__getitems__([self.key]))[0]
        return await dataset[self.key]


class OneFile(Part):
    """A dataset with no files of its own."""

    def __init__(self, kind: "type[_OfDataset]", dataset: Any, setting: Setting) -> None:
        self._kind, self._dataset, self._setting = kind, dataset, setting

    def open(self, piece: Piece, only: Sequence[Address] | None) -> Reading:
        return self._kind(self._dataset, self._setting, piece, only)


class _OfDataset(Reading):
    def __init__(
        self, dataset: Any, setting: Setting, piece: Piece, only: Sequence[Address] | None
    ) -> None:
        self._dataset, self._setting, self._piece, self._only = dataset, setting, piece, only
        self.name = f"the Mix's part {setting.label}, a {type(dataset).__name__}"


class IndexReading(_OfDataset):
    def records(self) -> Generator[Record, None, None]:
        dataset, setting, piece = self._dataset, self._setting, self._piece
        residue, modulus = piece.turns()
        first = piece.number + (residue - piece.number) % modulus
        numbers: Sequence[int] = range(first, len(dataset), modulus)
        if self._only is not None:
            numbers = [address.number for address in self._only]
        order = Permutation(len(dataset), setting.seed, 0, piece.round)
        whole = by_batch_only(dataset)
        awaited = whole and inspect.iscoroutinefunction(dataset.__getitems__)
        for at in range(0, len(numbers), _INDEXED_TOGETHER):
            some = numbers[at : at + _INDEXED_TOGETHER]
            keys = order[np.array(some)].tolist() if setting.shuffled else some
            for number, key in zip(some, keys, strict=True):
                waits = awaited if whole else awaits(dataset, key)
                yield number, key, INDEXED, Fetch(setting.number, key, waits)


class StreamReading(_OfDataset):
    """Every rank reads all of the stream, and a resume reads it from the start."""

    def records(self) -> Generator[Record, None, None]:
        piece = self._piece
        expected = piece.stamp
        if expected is None and piece.splits:
            with contextlib.closing(self._items()) as items:
                expected = next((digest(record[3]) for record in items), None)
        with contextlib.closing(self._items()) as items:
            first = list(itertools.islice(items, 1))
            self.stamp = digest(first[0][3]) if first else None
            if expected not in (None, self.stamp):
                raise Changed(
                    f"{self.name}, gave another first item when it was read again, so it cannot be "
                    "resumed or shared between ranks. Seed whatever shuffles it, or move that and "
                    "any augmentation to transform="
                )
            yield from selected(itertools.chain(first, items), piece, self._only)

    def _items(self) -> Generator[Record, None, None]:
        dataset, context = self._dataset, self._setting.draws(self._piece)
        if not hasattr(type(dataset), "__aiter__"):
            yield from numbered(lambda: dataset, context)
            return
        with contextlib.closing(pumped(dataset, context, self._setting.background)) as items:
            yield from numbered(lambda: items, context)


def pumped(dataset: Any, context: RngContext, background: Background) -> Generator[Any, None, None]:
    """Iterate over an async stream in one task, inside its context if it has one."""
    wanted: asyncio.Queue[Future[Any]] = asyncio.Queue()
    left: Future[None] = Future()

    async def pump() -> None:
        RNG_CONTEXT.set(context)
        reply = await wanted.get()
        try:
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(torch_draws.switched_on(context.routed))
                stack.enter_context(thread_state.single_threaded())
                if hasattr(type(dataset), "__aenter__"):
                    await stack.enter_async_context(dataset)
                items = aiter(dataset)
                if items is not dataset and hasattr(items, "aclose"):
                    stack.push_async_callback(items.aclose)
                async for item in items:
                    reply.set_result(item)
                    reply = await wanted.get()
            reply.set_result(_END)
        except Exception as error:
            if not reply.done():
                reply.set_exception(error)
        finally:
            left.set_result(None)

    task, begun = background.submit(pump), False
    try:
        while True:
            reply: Future[Any] = Future()
            background.call(wanted.put_nowait, reply)
            if (item := background.wait(reply)) is _END:
                return
            begun = True
            yield item
    finally:
        task.cancel()
        if begun:
            with contextlib.suppress(Stopped):
                background.wait(left)  # The dataset may be entered again at once.
