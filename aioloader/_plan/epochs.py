"""Which epoch comes next, and where an interrupted one goes on."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from aioloader._options import Options
from aioloader._plan import coverage, libraries, own_state
from aioloader._plan.checkpoint import Checkpoint, named_parts
from aioloader._plan.cursor import Cursor, Progress, ReaderMark, Snapshot, SourceProgress
from aioloader._plan.held import settled
from aioloader._plan.next_seeds import NextSeeds
from aioloader._plan.orders import draw_seed
from aioloader._plan.permutation import SeededSampler
from aioloader._plan.sampling import Sampling
from aioloader._rng import generators
from aioloader._util.seeds import derive


class Subject(NamedTuple):
    """What the epochs are of, as the loader's attributes stand now."""

    dataset: Any
    sampling: Sampling
    options: Options


class Seeds(NamedTuple):
    """What DataLoader draws in `iter()`."""

    base: int
    pipe: int | None
    shuffle: int | None = None
    """Set only by a loaded state. Otherwise it is drawn at the first `next`."""


class Epochs:
    """Owned by the consumer. A pass changes nothing here until it has delivered a batch."""

    def __init__(self) -> None:
        self.next = 0
        self.told: int | None = None
        self.resume: Cursor | None = None
        """Loaded from a state, for the next pass to go on from."""
        self.current: Cursor | None = None
        """The latest pass, until its consumer has seen the end."""
        self.latest: Cursor | None = None
        """The latest pass, even after its end."""
        self.dataset_epoch: int | None = None
        self.carried: tuple[Any, ...] = ()
        """The states that persistent workers' copies had when the last pass ended."""
        self.loaded = False
        """The dataset may have been given a state from the end of an iteration."""
        self.deferred = False
        """The dataset will take that state up only when it is next iterated."""
        self.begun = self.completed = False
        """Whether a pass of this loader has delivered a batch, and whether one has ended."""
        self._base_seed: int | None = None
        self._next_seeds: NextSeeds | None = None
        """Loaded from a state that was saved between passes."""
        self._apart = False
        self._sampler_epoch = 0
        self._loaded_epoch = 0
        self._sampler_is_behind = False
        self._barely_read: tuple[int, ...] = ()
        """The parts of which the last pass finished no file."""

    def tell(self, epoch: int, subject: Subject) -> None:
        subject.sampling.set_epoch(epoch)
        self._tell_dataset(epoch, subject.dataset)
        self.told = epoch

    def _tell_dataset(self, epoch: int, dataset: Any) -> None:
        if hasattr(type(dataset), "set_epoch"):
            dataset.set_epoch(epoch)
            self.dataset_epoch = epoch

    def draw_seeds(self, subject: Subject) -> Seeds | None:
        """Make DataLoader's draws. The base seed is drawn once only, if its workers persist."""
        options, loaded = subject.options, self._seeds_to_use(subject)
        if options.seed is not None:
            return None
        drawn = map(draw_seed, itertools.repeat(options.generator))
        draws = drawn if loaded is None else iter(loaded.seeds)
        pipe = next(draws) if libraries.is_pipe(subject.dataset) else None
        base = self._base_seed if options.persistent_workers else None
        if base is None:
            base = next(draws)
            if pipe is not None and options.num_workers:
                next(draws)  # DataLoader draws this for a copy of the pipe that it never reads.
        if options.persistent_workers:
            self._base_seed = base
        shuffles = loaded is not None and subject.sampling.order == "shuffled"
        return Seeds(base, pipe, next(draws) if shuffles else None)

    def _seeds_to_use(self, subject: Subject) -> NextSeeds | None:
        """The loaded seeds, if they take the place of the next pass's own draws."""
        loaded = self._next_seeds if _orders_by_global_generator(subject) else None
        return None if loaded is None or loaded.generator_was_restored() else loaded

    def forget_workers(self) -> None:
        """The next pass has new workers, although they persist."""
        self._base_seed, self.carried = None, ()

    def resumable(self, sampling: Sampling) -> Cursor | None:
        """The loaded cursor, unless the program has since moved to another epoch."""
        self._listen(sampling)
        for sampler in sampling.samplers:
            if isinstance(sampler, SeededSampler):
                sampler.follow(sampler.epoch)
        if self.resume is None or self.told not in (None, self.resume.epoch):
            return None
        cursor = copy.deepcopy(self.resume)
        if cursor.sampler_epoch is not None:
            sampling.set_epoch(cursor.sampler_epoch)
            self._sampler_epoch = cursor.sampler_epoch
        return cursor

    def fresh(self, subject: Subject, seeds: Seeds | None) -> Cursor:
        dataset, sampling, options = subject
        epoch = self.told if self.told is not None else self.next
        pipe_seed = shuffle_seed = None
        if options.seed is not None:
            key = derive(options.seed, epoch)
            worker_seed = derive(key, "workers", sampling.rank) >> 1
        else:
            seeds = seeds or self.draw_seeds(subject)
            assert seeds is not None
            reused = epoch if options.persistent_workers else 0
            key, pipe_seed, shuffle_seed = derive(seeds.base, reused), seeds.pipe, seeds.shuffle
            worker_seed = derive(key, "workers") >> 1 if reused else seeds.base
        stream = sampling.order == "stream"
        if stream and sampling.split:
            worker_seed = derive(options.seed or 0, epoch, "workers") >> 1  # one stream for all
        if stream and (sampling.split or options.seed is not None):
            many = sampling.share is not None or (options.num_workers or 1) > 1
            shared = many and libraries.is_sharding_pipe(dataset)
            pipe_seed = derive(options.seed or 0, epoch, "pipe") if shared else None
        marks = tuple(ReaderMark(snapshot=Snapshot(0, s, ended=True)) for s in self.carried)
        source = SourceProgress(streams=marks) if stream else SourceProgress(copies=self.carried)
        if (catalog := sampling.catalog) is not None:
            order = derive(options.seed or 0, epoch) if sampling.split else key
            source = SourceProgress(shards=(start := catalog.start(order)))
            parts, self._barely_read = self._barely_read, ()
            coverage.warn_of_unread_ends(dataset, parts)
            if sampling.endless and sampling.world > 1 and not self.begun:
                coverage.warn_of_unequal_shares(dataset, start, sampling.world)
        return Cursor(
            epoch=epoch,
            key=key,
            worker_seed=worker_seed,
            order=sampling.order,
            rank=sampling.rank,
            world=sampling.world,
            in_order=options.in_order,
            workers=options.num_workers or 1,
            sampler_epoch=sampling.told_epoch,
            shuffle_seed=shuffle_seed,
            apart=self._apart,
            generators=[generators.dump(g) for g in sampling.generators(options)],
            share=sampling.share,
            pipe_seed=pipe_seed,
            even=sampling.even,
            counts_steps=sampling.endless,
            layout=sampling.layout,
            dataset_state=None
            if options.patched
            else own_state.save_at_rest(dataset, options.isolate_rng),
            progress=Progress(source),
        )

    def peek(self, sampling: Sampling) -> "Epochs":
        """A copy that has heard what the sampler was told, for answers that change nothing."""
        twin = copy.copy(self)
        twin._listen(sampling)
        return twin

    def commit(self, cursor: Cursor, iterated_dataset: bool) -> None:
        self.deferred &= not iterated_dataset
        self.next, self.told, self.resume, self.current = cursor.epoch + 1, None, None, cursor
        self.latest, self._next_seeds = cursor, None
        self._apart, self.carried, self.begun = True, (), True  # apart, unless it is finished

    def finish(self, cursor: Cursor, handed_back: bool, carried: tuple[Any, ...]) -> None:
        if cursor.progress.source.shards and cursor.world > 1 and self.next <= cursor.epoch:
            self.commit(cursor, False)  # its files were empty, and the other ranks' were not
        if self.current is cursor:
            self.current, self._apart = None, cursor.apart or not handed_back
            self.carried, self.completed = carried, True
            shards = cursor.progress.source.shards
            if shards and shards.shuffled and cursor.counts_steps:
                self._barely_read = shards.barely_read()

    def _listen(self, sampling: Sampling) -> None:
        """Take up an epoch that a framework has set on the sampler only."""
        for sampler in sampling.samplers:
            if isinstance(sampler, SeededSampler) and sampler.told is not None:
                # Fabric counts from 0 again after a restart. The loaded state knows better.
                self._sampler_is_behind |= sampler.told < self._loaded_epoch
                if not self._sampler_is_behind:
                    self.told = sampler.told
        epoch = sampling.told_epoch
        if epoch is None:
            return
        saved = self.resume.sampler_epoch if self.resume else None
        if epoch != self._sampler_epoch if saved is None else epoch > saved:
            self.told = epoch
        self._sampler_epoch = epoch

    def save(
        self, subject: Subject, length: int | None, cursor: Cursor | None, unused_batch: bool
    ) -> Checkpoint:
        """`cursor` is that of a pass that has delivered nothing yet, if there is one.

        `unused_batch` says that the latest batch is only being held for the program.
        """
        dataset, sampling, options = subject
        cursor = cursor or self.resume or self.current
        if (
            cursor
            and self.told is not None
            and (cursor is self.current or cursor.epoch != self.told)
        ):
            cursor = None  # the program has since named an epoch to begin
        # The program may have told the dataset another epoch itself.
        epoch = getattr(dataset, "epoch", None) if self.dataset_epoch is not None else None
        stale = type(epoch) is int and epoch != self.dataset_epoch
        saved = Checkpoint(
            length=length,
            seed=options.seed,
            epoch=self.told if self.told is not None else self.next,
            base_seed=self._base_seed,
            generators=[],
            sampler_state=None,
            cursor=None,
            dataset_epoch=None if stale else self.dataset_epoch,
            files=sampling.catalog.fingerprints()[0] if sampling.catalog else None,
            parts=named_parts(dataset) if sampling.catalog else (),
        )
        if cursor is None:
            return replace(
                saved,
                generators=[generators.dump(g) for g in sampling.generators(options)],
                sampler_state=sampling.sampler_state(),
                apart=self._apart,
                dataset_state=own_state.save_at_rest(dataset, options.isolate_rng),
                carried=self.carried,
                next_seeds=self._seeds_to_use(subject)
                or (NextSeeds.peek() if _orders_by_global_generator(subject) else None),
            )
        if unused_batch and cursor.previous is not None:
            cursor = replace(cursor, progress=cursor.previous, reading=True)
        loaded = cursor is self.resume
        progress = settled(cursor.progress) if cursor.progress.source.copies else cursor.progress
        cursor = replace(cursor, progress=progress)
        cursor, state = _with_dataset_state(cursor, subject, loaded)
        return replace(saved, epoch=cursor.epoch, cursor=cursor, dataset_state=state)

    def load(self, saved: Checkpoint, subject: Subject, stay: bool = False) -> None:
        """Take up `saved`, which has been fitted. On an error, nothing has changed.

        With `stay`, the next pass is of that epoch even if this rank has nothing left in it.
        """
        dataset, sampling, options = subject
        cursor = saved.cursor
        state = cursor.progress.source.sampler.state if cursor else saved.sampler_state
        before = sampling.sampler_state()
        try:
            if sampling.stateful is not None and state is not None:
                own_state.load(sampling.stateful, state)
            deferred = own_state.load_at_rest(dataset, saved.dataset_state, options.isolate_rng)
        except Exception:
            if before is not None:
                own_state.load(sampling.stateful, before)
            raise
        if cursor is None:
            restore_generators(saved.generators, sampling, options)
        self.told = self.told if self.told == saved.epoch else None
        # Between passes, a program may name the next epoch before it loads the state.
        if saved.dataset_epoch is not None and (cursor is not None or self.told is None):
            self._tell_dataset(saved.dataset_epoch, dataset)
        elif self.told is not None:
            self._tell_dataset(self.told, dataset)
        self.next = self._loaded_epoch = saved.epoch
        self.told = saved.epoch if stay and cursor is not None else self.told
        self.resume, self.current, self.carried, self.loaded = cursor, None, saved.carried, True
        self.latest, self._next_seeds = None, saved.next_seeds and saved.next_seeds.loaded()
        self._base_seed, self._apart = saved.base_seed, saved.apart or cursor is not None
        self._sampler_epoch, self.deferred = sampling.told_epoch or 0, self.deferred or deferred

    def with_cursors(self, convert: Callable[[Any], Any]) -> "Epochs":
        """A copy with each cursor converted, to or from the form that a pickled loader holds."""
        twin = copy.copy(self)
        twin.latest = None
        twin.resume = self.resume and convert(self.resume)
        twin.current = self.current and convert(self.current)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Epochs()) | state)


def _orders_by_global_generator(subject: Subject) -> bool:
    """Whether the seeds that a pass draws from torch's global generator may decide its order."""
    _, sampling, options = subject
    if options.seed is not None or options.generator is not None:
        return False
    alone = sampling.world == 1 and sampling.share is None
    return alone and (sampling.order in ("shuffled", "stream") or bool(sampling.layout))


def _with_dataset_state(cursor: Cursor, subject: Subject, loaded: bool) -> tuple[Cursor, Any]:
    """Return `cursor` without states that the original dataset's makes needless, and that state."""
    source = cursor.progress.source
    if cursor.order == "stream":
        # Samples that stages hold may have to be read again from the very start.
        marked = source.streams and all(mark.snapshot for mark in source.streams)
        return cursor, None if marked and not cursor.layout else cursor.dataset_state
    state = own_state.save_at_rest(subject.dataset, subject.options.isolate_rng)
    inline = subject.options.num_workers == 0 and not loaded
    if inline and cursor.reading and not source.copies:
        return cursor, cursor.dataset_state  # its first batch is half read
    # The consumer's own reads leave the original exactly at the cursor, later changes included.
    exact = inline and not (cursor.reading or cursor.layout)
    if source.copies and (exact or all(own_state.same(c, state) for c in source.copies)):
        progress = cursor.progress._replace(source=source._replace(copies=()))
        cursor = replace(cursor, progress=progress)
    return cursor, state


def restore_generators(states: list[Any], sampling: Sampling, options: Options) -> None:
    for generator, state in zip(sampling.generators(options), states, strict=True):
        generators.load(generator, state)
