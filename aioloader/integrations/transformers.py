"""A transformers `Trainer` that reads through AioLoader."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import transformers
from torch.utils.data import RandomSampler
from transformers import Trainer

from aioloader import AioLoader
from aioloader._checkpoint import formats
from aioloader._shape import is_sharded, is_stream
from aioloader.integrations.accelerate import PreparedLoader

__all__ = ["AioTrainer", "AioTrainerMixin"]

_SET_BY_TRAINER = {
    "dataset": "train_dataset and eval_dataset",
    "batch_size": "per_device_train_batch_size and per_device_eval_batch_size",
    "shuffle": "train_sampling_strategy",
    "sampler": "train_sampling_strategy",
    "batch_sampler": "train_sampling_strategy",
    "collate_fn": "data_collator",
    "drop_last": "dataloader_drop_last",
}

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class AioTrainerMixin(_Base):
    """Put this before `Trainer`, or any subclass of it, among a class's bases.

    Args:
        loader_options: AioLoader's keyword arguments, such as `transform` and `retries`.
        eval_loader_options: Used to evaluate and predict. By default, those without `budget`.
    """

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        eval_loader_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not hasattr(Trainer, "get_resumed_dataloader"):
            raise RuntimeError(
                f"the Trainer of transformers {transformers.__version__} cannot resume another "
                "library's loader; upgrade transformers"
            )
        self.loader_options = _checked("loader_options", loader_options or {})
        self.eval_loader_options = self.loader_options
        if "budget" in self.loader_options:  # It would put predictions in another order.
            self.eval_loader_options = {**self.loader_options, "budget": None}
        if eval_loader_options is not None:
            self.eval_loader_options = _checked("eval_loader_options", eval_loader_options)
        self._training_loader: _TrainerLoader | None = None
        self._resumed_folder: str | None = None
        super().__init__(*args, **kwargs)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> PreparedLoader:
        args = self.args
        given = self.loader_options if is_training else self.eval_loader_options
        collate = self.data_collator
        # A transform may need the very columns that the model does not take.
        if given.get("transform") is None and _is_arrow_dataset(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        options: dict[str, Any] = {
            "batch_size": 1 if given.get("budget") else batch_size,
            "collate_fn": collate,
            "num_workers": args.dataloader_num_workers or None,
            "pin_memory": args.dataloader_pin_memory and args.device.type not in ("cpu", "mps"),
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "in_order": args.dataloader_in_order or not is_training,
            "seed": args.seed if args.data_seed is None else args.data_seed,
        }
        if not is_stream(dataset):
            sampler = sampler_fn(dataset) if sampler_fn else None
            options |= _sampling(sampler, dataset, args.dataloader_drop_last)
        elif is_training and is_sharded(dataset):
            options["shuffle"] = args.train_sampling_strategy != "sequential"
        if is_training and args.world_size > 1 and given.get("steps") is None:
            options["steps"] = self._steps_for(dataset, {**options, **given})
        loader = _TrainerLoader(self.accelerator, AioLoader(dataset, **(options | given)))
        if is_training:
            self._training_loader = loader
        return loader

    def _steps_for(self, dataset: Any, options: dict[str, Any]) -> int | None:
        """Where ranks could run out at different steps, the whole run is one pass."""
        if options.get("shard") is False or not options.get("even", True):
            return None
        unsplit: dict[str, Any] = {**options, "shard": None}
        uncounted = AioLoader(dataset, **unsplit)._spec().uncounted
        return self._whole_run() if uncounted else None

    def _whole_run(self) -> int | None:
        return max(0, self.args.max_steps) * self.args.gradient_accumulation_steps or None

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._training_loader is not None:
            self._training_loader.save(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._resumed_folder = checkpoint
        if checkpoint and self._training_loader is not None and not self.args.ignore_data_skip:
            self._training_loader.go_on_as_in(checkpoint, self._whole_run())
        super()._load_optimizer_and_scheduler(checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Put the loader at its saved position, without reading the samples before it."""
        if not isinstance(dataloader, _TrainerLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        if self._resumed_folder is None or not dataloader.resume(self._resumed_folder):
            warnings.warn(
                f"{self._resumed_folder} has no loader position, so {num_batches} batches are read "
                "and skipped. If another kind of Trainer saved it, the order was different",
                stacklevel=2,
            )
            dataloader.skip = num_batches
        return dataloader


class AioTrainer(AioTrainerMixin, Trainer):
    """`Trainer`, with the keyword arguments `loader_options` and `eval_loader_options`."""


class _TrainerLoader(PreparedLoader):
    skip = 0
    """Batches that the next pass reads and drops."""
    _resumed_epoch: int | None = None
    _epoch_offset = 0

    def go_on_as_in(self, folder: str, steps: int | None) -> None:
        """Keep what the Trainer chose for the run that saved `folder`: its order and its pass."""
        for saved in self._saved(folder, 0)[:1]:
            self.loader._shuffles_files &= saved.get("shuffled", False)
            cursor = formats.decode(saved["loader"]).cursor
            if cursor and cursor.counts_steps and self.loader.steps is None:
                self.loader.steps = steps

    def resume(self, folder: str) -> bool:
        if not self.load(folder):
            return False
        state = self._state()
        finished = state["finished"]
        self._resumed_epoch = state["loader"]["epoch"] if finished is None else finished
        return True

    def set_epoch(self, epoch: int) -> None:
        # Where the dataset has no length, a resumed Trainer counts epochs from 0 again.
        if self._resumed_epoch is not None:
            self._epoch_offset, self._resumed_epoch = self._resumed_epoch - epoch, None
        super().set_epoch(epoch + self._epoch_offset)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        skip, self.skip = self.skip, 0
        return itertools.islice(super().__iter__(), skip, None)


def _checked(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise TypeError(f"{name} must be a dict of AioLoader's arguments, not {type(options)}")
    for key in options:
        if key in _SET_BY_TRAINER:
            raise ValueError(
                f"the Trainer sets {key}; take it out of {name} and use {_SET_BY_TRAINER[key]}"
            )
        if key not in inspect.signature(AioLoader.__init__).parameters:
            raise TypeError(f"{name} has {key!r}, which is not an argument of AioLoader")
    return dict(options)


def _is_arrow_dataset(dataset: Any) -> bool:
    kinds = type(dataset).__mro__
    return any((k.__module__, k.__name__) == ("datasets.arrow_dataset", "Dataset") for k in kinds)


def _sampling(sampler: Any, dataset: Any, drop_last: bool) -> dict[str, Any]:
    if type(sampler).__name__ == "BatchRebalanceSampler":  # it yields this process's batches
        return {"batch_sampler": sampler, "batch_size": 1, "shard": False}
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(dataset):
        return {"shuffle": True, "drop_last": drop_last}
    return {"sampler": sampler, "drop_last": drop_last}
