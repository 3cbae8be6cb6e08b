"""Which epoch comes next, and where an interrupted one goes on."""

import copy
from typing import Any

from aioloader._isolation import generators
from aioloader._options import Options
from aioloader._plan.checkpoint import Checkpoint
from aioloader._plan.cursor import Cursor
from aioloader._plan.orders import draw_seed
from aioloader._plan.permutation import SeededSampler
from aioloader._plan.sampling import Sampling
from aioloader._seeds import derive


class Epochs:
    """Owned by the consumer. A pass changes nothing here until it has delivered a batch."""

    def __init__(self) -> None:
        self.next = 0
        self.told: int | None = None
        self.resume: Cursor | None = None
        """Loaded from a state, for the next pass to go on from."""
        self.current: Cursor | None = None
        """The latest pass, until its consumer has seen the end."""
        self._base_seed: int | None = None
        self._apart = False
        self._sampler_epoch = 0
        self._loaded_epoch = 0
        self._sampler_is_behind = False

    def draw_base_seed(self, options: Options) -> int | None:
        """Make the draw that DataLoader makes in `iter()`: once only, if its workers persist."""
        if options.seed is not None:
            return None
        if not options.persistent_workers:
            return draw_seed(options.generator)
        if self._base_seed is None:
            self._base_seed = draw_seed(options.generator)
        return self._base_seed

    def resumable(self, sampling: Sampling) -> Cursor | None:
        """The loaded cursor, unless the program has since moved to another epoch."""
        self._listen(sampling)
        if self.resume is None or self.told not in (None, self.resume.epoch):
            return None
        cursor = copy.deepcopy(self.resume)
        if cursor.sampler_epoch is not None:
            sampling.set_epoch(cursor.sampler_epoch)
            self._sampler_epoch = cursor.sampler_epoch
        return cursor

    def fresh(self, sampling: Sampling, options: Options, base_seed: int | None) -> Cursor:
        epoch = self.told if self.told is not None else self.next
        if options.seed is not None:
            key = derive(options.seed, epoch)
            worker_seed = derive(key, "workers", sampling.rank) >> 1
        else:
            base_seed = self.draw_base_seed(options) if base_seed is None else base_seed
            assert base_seed is not None
            reused = epoch if options.persistent_workers else 0
            key = derive(base_seed, reused)
            worker_seed = derive(key, "workers") >> 1 if reused else base_seed
        if sampling.order == "stream" and sampling.split:
            worker_seed = derive(options.seed or 0, epoch, "workers") >> 1  # one stream for all
        rank, world = sampling.rank, sampling.world
        cursor = Cursor(epoch, key, worker_seed, sampling.order, rank, world, options.in_order)
        cursor.sampler_epoch, cursor.workers = sampling.told_epoch, options.num_workers or 1
        cursor.apart = self._apart
        cursor.generators = [generators.dump(g) for g in sampling.generators(options)]
        return cursor

    def commit(self, cursor: Cursor) -> None:
        self.next, self.told, self.resume, self.current = cursor.epoch + 1, None, None, cursor
        self._apart = True  # unless the pass is finished

    def finish(self, cursor: Cursor, handed_back: bool) -> None:
        if self.current is cursor:
            self.current, self._apart = None, cursor.apart or not handed_back

    def _listen(self, sampling: Sampling) -> None:
        """Take up an epoch that a framework has set on the sampler only."""
        for sampler in sampling.samplers:
            if isinstance(sampler, SeededSampler) and sampler.told is not None:
                # Fabric counts from 0 again after a restart. The loaded state knows better.
                self._sampler_is_behind |= sampler.told < self._loaded_epoch
                if not self._sampler_is_behind:
                    self.told = sampler.told
                sampler.told = None
        epoch = sampling.told_epoch
        if epoch is None:
            return
        saved = self.resume.sampler_epoch if self.resume else None
        if epoch != self._sampler_epoch if saved is None else epoch > saved:
            self.told = epoch
        self._sampler_epoch = epoch

    def save(
        self, sampling: Sampling, options: Options, length: int | None, cursor: Cursor | None
    ) -> Checkpoint:
        """`cursor` is that of a pass that has delivered nothing yet, if there is one."""
        self._listen(sampling)
        cursor = cursor or self.resume or self.current
        if cursor is not None and self.told in (None, cursor.epoch):
            restarts = self.told is not None and cursor is self.current
            if not restarts:
                return Checkpoint(
                    length, options.seed, cursor.epoch, self._base_seed, [], None, cursor
                )
        epoch = self.told if self.told is not None else self.next
        states = [generators.dump(generator) for generator in sampling.generators(options)]
        sampler = sampling.sampler_state()
        return Checkpoint(
            length, options.seed, epoch, self._base_seed, states, sampler, None, self._apart
        )

    def load(self, saved: Checkpoint, sampling: Sampling, options: Options) -> None:
        """Take up `saved`, which `check_fits` has passed. On an error, nothing has changed."""
        cursor = saved.cursor
        state = cursor.sampler_state if cursor else saved.sampler_state
        if sampling.stateful is not None and state is not None:
            before = sampling.sampler_state()
            try:
                sampling.stateful.load_state_dict(copy.deepcopy(state))
            except Exception:
                sampling.stateful.load_state_dict(before)
                raise
        if cursor is None:
            restore_generators(saved.generators, sampling, options)
        self.told = self.told if self.told == saved.epoch else None
        self.next = self._loaded_epoch = saved.epoch
        self.resume, self.current = cursor, None
        self._base_seed, self._apart = saved.base_seed, saved.apart or cursor is not None
        self._sampler_epoch = sampling.told_epoch or 0


def restore_generators(states: list[Any], sampling: Sampling, options: Options) -> None:
    for generator, state in zip(sampling.generators(options), states, strict=True):
        generators.load(generator, state)
