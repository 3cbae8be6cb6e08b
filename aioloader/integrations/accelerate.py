"""`accelerator.prepare` for an AioLoader, which Accelerate would replace with a DataLoader."""

import contextlib
import copy
import itertools
import os
import warnings
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from accelerate import Accelerator
from torch.utils.data import BatchSampler, DataLoader
from torch.utils.data.dataloader import _InfiniteConstantSampler

from aioloader import AioLoader
from aioloader._checkpoint import all_ranks, formats
from aioloader._plan.checkpoint import Checkpoint
from aioloader._plan.origins import Contents
from aioloader._shape import is_sharded

__all__ = ["PreparedLoader", "prepare"]

_END = object()
_KEYS = {"loader", "finished"}
_hooked: weakref.WeakSet[Accelerator] = weakref.WeakSet()


def prepare(
    accelerator: Accelerator, *objects: Any, device_placement: list[bool | None] | None = None
) -> Any:
    """Do what `accelerator.prepare(*objects)` does, but keep each AioLoader among them.

    From then on `accelerator.save_state` and `load_state` cover the loaders' positions too.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(
            f"the first argument must be the Accelerator, not {type(accelerator)}: "
            "prepare(accelerator, model, optimizer, loader)"
        )
    placements = [None] * len(objects) if device_placement is None else device_placement
    if len(placements) != len(objects):
        raise ValueError(f"device_placement needs one entry for each of the {len(objects)} objects")
    kept = [
        PreparedLoader(accelerator, each, placed) if isinstance(each, AioLoader) else each
        for each, placed in zip(objects, placements, strict=True)
    ]
    if accelerator not in _hooked:
        _add_checkpoint_hooks(accelerator)
    share = _data_parallel_share(accelerator)
    prepared = accelerator.prepare(*kept, device_placement=device_placement)
    if _data_parallel_share(accelerator) != share:  # DeepSpeed makes its mesh only in there
        for original, each in zip(objects, kept, strict=True):
            if each is not original:
                each._adopt(accelerator, original)
    return prepared


class PreparedLoader(DataLoader[Any]):
    """What `prepare` returns. Other attributes are those of `.loader`, a copy of the original.

    Accelerate must know that a batch is the last while it is in use, so this holds one batch
    more than the program has seen. Its `state_dict` does not count that one.
    """

    _is_accelerate_prepared = True

    def __init__(
        self, accelerator: Accelerator, loader: AioLoader[Any], device_placement: bool | None = None
    ) -> None:
        self._placed = (
            accelerator.device_placement if device_placement is None else device_placement
        )
        self.gradient_state = accelerator.gradient_state
        self.end_of_dataloader = False
        self.remainder = -1
        """How many of the last gathered samples are real: 0 for all, -1 if it is not known."""
        self.total_batch_size: int | None = None
        self._process, self._processes = accelerator.process_index, accelerator.num_processes
        self._seen: dict[str, Any] | None = None
        self._contents: Contents | None = None
        self._upcoming_epoch: int | None = None
        self._finished_epoch: int | None = None
        self._nothing_left = False
        self._gathered: BatchSampler | None = None
        """Makes the batches that `gather` would give, where their layout is fixed."""
        self._adopt(accelerator, loader)

    def _adopt(self, accelerator: Accelerator, original: AioLoader[Any]) -> None:
        self.loader = loader = copy.copy(original)
        if self._placed and loader.device is None:
            loader.device = accelerator.device
        if loader.shard is not False and not _has_own_share(loader):
            self._shard(accelerator)

    def _shard(self, accelerator: Accelerator) -> None:
        loader = self.loader
        if not isinstance(loader.shard, tuple | list):
            loader.shard = _data_parallel_share(accelerator)
        world = loader.shard[1]
        batches = loader.batch_sampler
        stream = isinstance(loader.sampler, _InfiniteConstantSampler)
        # Stages that regroup samples, or uneven ranks, leave no fixed layout to gather by.
        free = stream or loader._spec().sampling.layout or not loader.even
        regular = batches if type(batches) is BatchSampler and not free else None
        if world > 1:
            _check_settings(accelerator, regular, world)
        if regular is None:
            return
        self.total_batch_size = regular.batch_size * (1 if accelerator.split_batches else world)
        self._gathered = BatchSampler(regular.sampler, self.total_batch_size, regular.drop_last)
        self._count_remainder()
        if world > 1:
            vars(loader)["batch_sampler"] = _Slices(self._gathered, world)

    def _count_remainder(self) -> None:
        """The dataset or the sampler may have another length in each pass."""
        self.remainder = -1
        if (whole := self._gathered) is not None:
            with contextlib.suppress(TypeError):  # a sampler need not have a length
                samples = len(whole.sampler)  # type: ignore[arg-type]
                full = whole.drop_last or self.loader.steps
                self.remainder = 0 if full else samples % whole.batch_size

    @property
    def total_dataset_length(self) -> int:
        """The dataset's length over all processes."""
        dataset: Any = self.loader.dataset
        return int(dataset.total_length if hasattr(dataset, "total_length") else len(dataset))

    def get_sampler(self) -> Any:
        """The sampler that the batches are made from."""
        sampler = self.loader._index_sampler
        if isinstance(sampler, _Slices):
            sampler = sampler.batch_sampler
        return getattr(sampler, "sampler", None)

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "loader" in vars(self) and name in vars(self.loader) and not name.startswith("_"):
            setattr(self.loader, name, value)
        else:
            super().__setattr__(name, value)

    @property  # type: ignore[misc]
    def multiprocessing_context(self) -> NoReturn:
        """Only code that is rebuilding this as a DataLoader reads it."""
        raise RuntimeError(
            "rebuilding this loader as a DataLoader, as skip_first_batches does, would lose its "
            "shard and its transform. accelerator.load_state() has already put it at the right "
            "batch, so iterate over it as it is"
        )

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self._begin():
            return
        with self._active():
            batches = iter(self.loader)
            batch = next(batches, _END)
            while batch is not _END:
                self._mark()
                try:
                    following = next(batches, _END)
                except Exception:
                    yield batch  # the failure keeps its place in the order
                    raise
                if following is _END:
                    self._reach_end()
                yield batch
                batch = following
            self._seen = None

    async def __aiter__(self) -> AsyncIterator[Any]:
        if not self._begin():
            return
        with self._active():
            batches = aiter(self.loader)
            batch = await anext(batches, _END)
            while batch is not _END:
                self._mark()
                try:
                    following = await anext(batches, _END)
                except Exception:
                    yield batch
                    raise
                if following is _END:
                    self._reach_end()
                yield batch
                batch = following
            self._seen = None

    def _begin(self) -> bool:
        """Tell the sampler and the dataset the epoch, as Accelerate does. False: it is over."""
        nothing_left, self._nothing_left = self._nothing_left, False
        self._seen = self._finished_epoch = None
        if not nothing_left and self._upcoming_epoch is not None:
            self.loader.set_epoch(self._upcoming_epoch)
            self._upcoming_epoch = None
        return not nothing_left

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        self.end_of_dataloader = False
        self._count_remainder()
        self.gradient_state._add_dataloader(self)
        try:
            yield
        finally:
            self.gradient_state._remove_dataloader(self)

    def _mark(self) -> None:
        saved, self._contents = self.loader._checkpoint(), self.loader._contents()
        self._upcoming_epoch = saved.epoch + 1
        self._seen = {"loader": saved, "finished": None}

    def _reach_end(self) -> None:
        state = self.loader.state_dict()
        self.end_of_dataloader = True
        self._seen = {"loader": state, "finished": state["epoch"] - 1}

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch number `epoch`."""
        self._nothing_left = self._finished_epoch is not None and epoch == self._finished_epoch
        if not self._nothing_left:
            self.loader.set_epoch(epoch)
            self._seen = self._upcoming_epoch = None

    def origins(self) -> list[Any]:
        """Return where the batch that the program received last came from."""
        return self.loader._origins(self._contents)

    def state_dict(self) -> dict[str, Any]:
        """Return what the program has received so far."""
        return all_ranks.for_caller(self._state)

    def _state(self) -> dict[str, Any]:
        if self._seen is not None and isinstance(self._seen["loader"], Checkpoint):
            return {**self._seen, "loader": formats.encode(self._seen["loader"])}
        if self._seen is not None:
            return copy.deepcopy(self._seen)
        return {"loader": self.loader.state_dict(), "finished": None}

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass go on from `state_dict`, or from a list of all processes' states."""
        listed = isinstance(state_dict, list | tuple)
        states: Any = state_dict if listed else all_ranks.states_in(state_dict) or [state_dict]
        if not (states and all(isinstance(s, Mapping) and s.keys() >= _KEYS for s in states)):
            raise ValueError(
                "this is not the state of a prepared loader; load a plain AioLoader's state "
                "into the .loader attribute"
            )
        inner, ends = [state["loader"] for state in states], {s["finished"] for s in states}
        self.loader.load_state_dict(inner[0] if len(inner) == 1 else {"ranks": inner})
        loaded = all_ranks.own(self.loader.state_dict)
        self._finished_epoch, self._nothing_left = ends.pop() if len(ends) == 1 else None, False
        self._seen = {"loader": loaded, "finished": self._finished_epoch}
        self._upcoming_epoch = min(state["epoch"] for state in inner)

    def save(self, folder: str | os.PathLike[str], number: int = 0) -> None:
        """Write the state into a checkpoint folder, where each process has its own file."""
        facts = {"processes": self._processes, "shuffled": self.loader._shuffles_files}
        torch.save(self._state() | facts, _state_file(folder, number, self._process))

    def load(self, folder: str | os.PathLike[str], number: int = 0) -> bool:
        """Take up what `save` wrote. Return False if the folder holds no such state."""
        if states := self._saved(folder, number):
            self.load_state_dict(states)
        return bool(states)

    def _saved(self, folder: str | os.PathLike[str], number: int) -> list[dict[str, Any]]:
        """This process's state, or all where files must be dealt to another number of them."""

        def read(*processes: int) -> Iterator[dict[str, Any]]:
            paths = (_state_file(folder, number, process) for process in processes)
            return (torch.load(path, weights_only=True) for path in paths if path.exists())

        # Process 0's file says how many there were, since an earlier run may have left more files.
        if (first := next(read(0, self._process), None)) is None:
            return []
        cursor = first["loader"]["cursor"]
        count = first.get("processes", cursor["world"] if cursor else self._processes)
        if count != self._processes and is_sharded(self.loader.dataset):
            return list(read(*range(count)))
        return [next(read(self._process % count), first)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.loader.close()


class _Slices:
    """Cuts each global batch into one full batch a process, for the loader to deal out.

    `gather_for_metrics` relies on this layout: samples in order, and padding only at the end.
    """

    def __init__(self, batch_sampler: BatchSampler, world: int) -> None:
        self.batch_sampler = batch_sampler
        self.batch_size = batch_sampler.batch_size // world
        self.world = world

    def __len__(self) -> int:
        return len(self.batch_sampler) * self.world

    def __iter__(self) -> Iterator[list[Any]]:
        for whole in self.batch_sampler:
            padded = itertools.cycle(whole)
            for _ in range(self.world):
                yield list(itertools.islice(padded, self.batch_size))


def _has_own_share(sampler: Any) -> bool:
    if getattr(sampler, "num_replicas", 1) > 1 or getattr(sampler, "num_processes", 1) > 1:
        return True
    inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    return any(_has_own_share(s) for s in inner if s is not None and s is not sampler)


def _data_parallel_share(accelerator: Accelerator) -> tuple[int, int]:
    """Processes that hold parts of one model replica read the same batches."""
    mesh = accelerator._prepare_device_mesh()
    names = mesh.mesh_dim_names if mesh else ()
    replica = 1
    for name in {"tp", "cp"}.intersection(names):
        replica *= mesh[name].size()
    return accelerator.process_index // replica, accelerator.num_processes // replica


def _check_settings(accelerator: Accelerator, batches: BatchSampler | None, world: int) -> None:
    if accelerator.dispatch_batches or not accelerator.even_batches:
        raise ValueError(
            "with an AioLoader every process reads its own batches, and all read equally many; "
            "leave dispatch_batches and even_batches at their defaults"
        )
    if accelerator.split_batches and (batches is None or batches.batch_size % world):
        raise ValueError(
            f"split_batches needs a map-style dataset and a batch_size that {world} processes "
            "can divide; change batch_size, or leave split_batches off"
        )


def _state_file(folder: str | os.PathLike[str], number: int, process: int) -> Path:
    return Path(folder, f"aioloader_{number}_process_{process}.bin")


def _add_checkpoint_hooks(accelerator: Accelerator) -> None:
    """Accelerate's own support for stateful loaders has all processes write to one file."""
    owner = weakref.proxy(accelerator)

    def loaders() -> Iterator[tuple[int, PreparedLoader]]:
        return enumerate(each for each in owner._dataloaders if isinstance(each, PreparedLoader))

    def save(models: Any, weights: Any, folder: str) -> None:
        for number, loader in loaders():
            loader.save(folder, number)

    def load(models: Any, folder: str) -> None:
        for number, loader in loaders():
            if not loader.load(folder, number):
                warnings.warn(
                    f"{folder} has no position for loader {number}, which starts its epoch again",
                    stacklevel=3,
                )

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    _hooked.add(accelerator)
