"""A patched DataLoader's passes, which an AioLoader with the same arguments makes."""

import contextlib
import weakref
from collections.abc import Hashable
from types import MethodType
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from aioloader import _conversion
from aioloader._composites import awaitable
from aioloader._loader import AioLoader
from aioloader._pass.iterators import Iterator
from aioloader._pass.spec import Spec
from aioloader._patch.feed import Feed
from aioloader._plan.epochs import Epochs
from aioloader._plan.libraries import is_pipe
from aioloader._shape import shape_of
from aioloader._tuning.load import Learnt

_RESAMPLING = {"shuffle", "sampler", "batch_sampler", "drop_last", "seed", "shard"}
_RESAMPLING |= {"transform", "budget", "max_wait", "steps"}
_PACING = {"num_workers", "prefetch_factor"}


class Unservable(Exception):
    """AioLoader refuses a DataLoader's own arguments."""


class _History:
    """What outlasts a loader's pass. It is kept beside the loader, and has no way back to it."""

    def __init__(self, loader: DataLoader[Any], options: dict[str, Any]) -> None:
        key = id(loader)
        self.loader = weakref.ref(loader, lambda _: _histories.pop(key, None))
        self.options, self.epochs = options, Epochs()
        self.learnt: dict[Hashable, Learnt] = {}

    def is_under(self, options: dict[str, Any]) -> bool:
        own = self.options
        return own.keys() == options.keys() and all(own[name] is options[name] for name in own)


_histories: dict[int, _History] = {}


def resamples(options: dict[str, Any]) -> bool:
    """Whether `options` may change which samples make a batch."""
    return "batch_size" in options or any(options.get(name) is not None for name in _RESAMPLING)


def twin_of(
    loader: DataLoader[Any], options: dict[str, Any], feed: Feed | None = None
) -> AioLoader[Any]:
    implied: dict[str, Any] = {"snapshot_every_n_steps": None}
    if feed is not None and loader._auto_collation:
        implied["batch_sampler"] = feed
    elif feed is not None:
        implied["sampler"] = feed
    try:
        if options.get("persistent_workers", loader.persistent_workers):
            implied |= _weakly_bound(loader)
        if _reads_as_the_trainer(loader, options):
            implied["isolate_rng"] = False
        twin = AioLoader[Any](**_conversion.arguments_of(loader, implied | options, AioLoader))
        vars(twin)["_served_as"] = True, _imitates(loader, options, twin._spec())
        return twin
    except (AttributeError, TypeError, ValueError) as error:
        if not options:
            raise Unservable(error) from error
        twin_of(loader, {}, feed)
        error.add_note(
            f"aioloader: patch() gave {', '.join(options)} to a {type(loader).__name__} of "
            f"{type(loader.dataset).__name__}"
        )
        raise


def _imitates(loader: DataLoader[Any], options: dict[str, Any], spec: Spec) -> bool:
    """Whether the options leave the workers, seeds and stages as DataLoader would have them."""
    given, shape = spec.options, spec.shape
    same_workers = bool(given.num_workers) and given.num_workers == loader.num_workers
    same_workers = same_workers and given.isolation in ("auto", "copy") and not given.guarded
    same_draws = given.seed is None and options.get("isolate_rng") is not True
    staged = spec.stages or spec.sampling.layout or shape.awaited or shape.sharded
    return same_workers and same_draws and not staged


def needs_nothing(loader: DataLoader[Any], options: dict[str, Any]) -> bool:
    """Whether DataLoader's own iterator, which starts no process here, does all that is asked."""
    if options or loader.num_workers or isinstance(loader, AioLoader):
        return False
    with contextlib.suppress(TypeError):  # DataLoader has its own words for what is no dataset.
        return not shape_of(awaitable(loader.dataset), loader._auto_collation).awaited
    return True


def _weakly_bound(loader: DataLoader[Any]) -> dict[str, Any]:
    """Workers that hold the loader's own methods would keep it, and so themselves, alive."""
    functions = {name: getattr(loader, name) for name in ("collate_fn", "worker_init_fn")}
    return {
        name: MethodType(function.__func__, weakref.proxy(loader))
        for name, function in functions.items()
        if isinstance(function, MethodType) and function.__self__ is loader
    }


def _reads_as_the_trainer(loader: DataLoader[Any], options: dict[str, Any]) -> bool:
    """Without workers, a DataLoader's dataset draws from the trainer's own generators."""
    if loader.num_workers or options.get("num_workers", 0) != 0:
        return False
    if any(options.get(name) is not None for name in ("seed", "transform")):
        return False
    return not shape_of(awaitable(loader.dataset), loader._auto_collation).awaited


class PatchedIterator(_BaseDataLoaderIter):
    """It has the private methods by which DataLoader and its subclasses drive their iterators."""

    def __init__(self, loader: DataLoader[Any], history: _History) -> None:
        options = history.options
        # Without a cycle, dropping a loader ends its persistent workers at once.
        self._loader = loader if _weakly_bound(loader) else None
        self._feed = None
        if not (isinstance(loader.dataset, IterableDataset) or resamples(options)):
            self._feed = Feed(loader, paced=_PACING.isdisjoint(options))
        self._twin = twin_of(loader, options, self._feed)
        self._twin._follow(history.epochs, history.learnt)
        self._epochs = history.epochs
        self._dataset, self._index_sampler = loader.dataset, loader._index_sampler
        self._num_workers = loader.num_workers
        self._sized: Any = self._twin if resamples(options) else self._index_sampler
        self._batches: Iterator | None = None
        if self._feed is not None:
            self._feed.open()
        self._reset(loader, first_iter=True)

    @property
    def persists(self) -> bool:
        return self._twin.persistent_workers

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Draw what DataLoader draws, in its order. With workers, it reads the sampler at once."""
        if self._batches is not None:
            if self.persists and self._batches._pass.spec.options.imitates:
                self._finish_handed_out(self._batches)
            self._batches.close()
        self._num_yielded = 0
        self._twin._IterableDataset_len_called = loader._IterableDataset_len_called
        self._batches = self._begin(draws=first_iter or not loader.persistent_workers)
        if self._num_workers:  # DataLoader forks before it reads the sampler, which may write.
            self._batches._copy_dataset()
        if self._feed is not None and (self._num_workers or not first_iter):
            self._feed.open()
            self._feed.fill()
        if self._num_workers:
            self._batches._start()

    def _finish_handed_out(self, batches: Iterator) -> None:
        """Persistent workers make the batches that they were handed, and so move their draws on."""
        if self._feed is not None:
            self._feed.close()
        batches._finish(self._num_workers * (self._twin.prefetch_factor or 2))

    def _begin(self, draws: bool) -> Iterator:
        """`draws`: DataLoader would draw a base seed now. Options must not change that."""
        if draws:
            self._epochs.forget_workers()
        if draws or self.persists or is_pipe(self._dataset):
            return iter(self._twin)
        generator = self._twin.generator or torch.default_generator
        state, batches = generator.get_state(), iter(self._twin)
        generator.set_state(state)
        return batches

    def __next__(self) -> Any:
        assert self._batches is not None
        if self._feed is not None:
            self._feed.advance()
        batch = next(self._batches)
        self._num_yielded += 1
        return batch

    def __len__(self) -> int:
        return len(self._sized)

    def _shutdown_workers(self) -> None:
        self._twin.close()


def history_of(loader: DataLoader[Any], options: dict[str, Any]) -> _History:
    """A new history begins without the persistent workers that the loader had until now."""
    history = _histories.get(id(loader))
    if history is None or not history.is_under(options):
        history = _histories[id(loader)] = _History(loader, options)
        loader._iterator = None
    return history


def iterator_for(loader: DataLoader[Any], options: dict[str, Any]) -> PatchedIterator:
    history, kept = history_of(loader, options), loader._iterator
    if isinstance(kept, PatchedIterator) and kept.persists and not loader.persistent_workers:
        kept._reset(loader)
        return kept
    iterator = PatchedIterator(loader, history)
    if iterator.persists and not loader.persistent_workers:
        loader._iterator = iterator  # it is the patch that asks for these workers to be kept
    return iterator


def forget_all() -> None:
    while _histories:
        if (loader := _histories.popitem()[1].loader()) is not None:
            loader._iterator = None
