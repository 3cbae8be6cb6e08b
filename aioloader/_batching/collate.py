"""`default_collate`'s results, made faster. torch still walks the containers."""

import array
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import TensorDataset
from torch.utils.data._utils import collate as stock

from aioloader._batching.buffers import (
    LARGE_ROW_BYTES,
    Buffers,
    Rows,
    is_numeric,
    is_plain,
)
from aioloader._batching.placement import Placement
from aioloader._engine.lookahead import Lookahead
from aioloader._engine.protocols import Step, Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.work import Block, Job, Outcome
from aioloader._options import Options
from aioloader._rng.contexts import RNG_CONTEXT, RngContext
from aioloader._shape import is_plain_subset
from aioloader._util.seeds import derive
from aioloader._util.sizes import LARGE_BYTES, size_of

_STOCK: dict[Any, Callable[..., Any]] = {
    torch.Tensor: stock.collate_tensor_fn,
    np.ndarray: stock.collate_numpy_array_fn,
    float: stock.collate_float_fn,
    int: stock.collate_int_fn,
}
_UNCONVERTED = frozenset({str, bytes, int, float, bool, type(None)})
_ARRAY_TRAITS: tuple[Any, ...] = (type, len, operator.attrgetter("strides"))
_TENSOR_TRAITS = operator.attrgetter("dtype", "requires_grad", "is_cpu", "layout")


def is_default(collate_fn: Any) -> bool:
    """Whether `collate_fn` is torch's, with none of the types handled here overridden."""
    registered = stock.default_collate_fn_map
    return (
        collate_fn is stock.default_collate
        and all(registered.get(kind) is function for kind, function in _STOCK.items())
        and not any(isinstance(kind(), tuple(registered)) for kind in (dict, list, tuple))
    )


def _converted(sample: Any) -> Any:
    """`default_convert`'s result. torch takes a microsecond over each item of a column's list."""
    if type(sample) is dict:
        return {key: _converted(value) for key, value in sample.items()}
    if type(sample) is list and _UNCONVERTED.issuperset(map(type, sample)):
        return sample.copy()
    return stock.default_convert(sample)


class Gatherable:
    """A dataset that may be able to make a whole batch at once, running none of the user's code."""

    def can_gather(self) -> bool:
        raise NotImplementedError

    def gather(self, indices: list[int], scopes: Iterable[None], buffers: Buffers) -> Any:
        """What `default_collate` makes of the samples. Each step of `scopes` begins one's draws."""
        raise NotImplementedError


class CollateStep(Step):
    """Makes a block's samples into a batch, and sends it to its device."""

    whole = True
    skippable = False

    def __init__(
        self, options: Options, queue: StageQueue, lookahead: Lookahead, key: int, batching: bool
    ) -> None:
        super().__init__(("collate",), queue)
        self.buffers, self.placement = Buffers(options.max_buffer_bytes), Placement(options)
        self._sends = self.placement.active
        self._lookahead, self._batching = lookahead, batching
        self._key, self._routed = derive(key, "collate"), options.isolate_rng
        self._fetch_key = derive(key, "fetch")
        default = batching and is_default(options.collate_fn)
        self._collator = Collator(self.buffers) if default else None
        self._converts = not batching and options.collate_fn is stock.default_convert

    def run(self, job: Job, worker: Worker) -> Outcome:
        return self.run_on(job.block.take_samples(), job.block.size, job.block, worker)

    def run_on(self, samples: Any, size: float, block: Block, worker: Worker) -> Outcome:
        position = block.positions[0] if block.positions else -1
        RNG_CONTEXT.set(RngContext(self._key, position, self._routed))
        small = size < LARGE_BYTES
        if self._collator is not None:
            return self.finish(self._collator(samples, block.scratch.get("rows")), small)
        if self._converts:
            # It has the memory of the sample, which has been measured thoroughly.
            outcome = self.finish(_converted(samples[0]), small=True)
            return Outcome(outcome.values, max(outcome.size, size))
        return self.finish(worker.state.collate(samples if self._batching else samples[0]), small)

    def gather(self, dataset: Any, block: Block, ints: bool) -> Outcome:
        """Fetch and collate in one. Raises unless the indices are `ints`, or turn out to be."""
        indices = block.indices
        while is_plain_subset(dataset):
            indices = [dataset.indices[index] for index in indices]
            dataset, ints = dataset.dataset, False
        if not indices or not (ints or set(map(type, indices)) <= {int, np.int64, np.int32}):
            raise TypeError("not a list of ints")
        if isinstance(dataset, Gatherable):
            return self.finish(dataset.gather(indices, self._scopes(block), self.buffers))
        return self.finish(_select(dataset.tensors, indices, self.buffers))

    def _scopes(self, block: Block) -> Iterator[None]:
        """Give each sample in turn the draws that its own fetch would have."""
        RNG_CONTEXT.set(context := RngContext(self._fetch_key, 0, self._routed))
        for context.position in block.positions:
            context.made = None
            yield

    def finish(self, batch: Any, small: bool = False) -> Outcome:
        """`small` says that the batch's samples were measured, and none of them is large."""
        size = size_of(batch, thorough=not small)
        return Outcome(self.placement.send(batch) if self._sends else batch, size)

    def light(self, block: Block) -> bool:
        small = block.size < LARGE_BYTES
        return small and self._collator is not None and not self._sends

    def rows_for(self, block: Block) -> Rows | None:
        """Where the step before this one should put large tensors, to save a copy."""
        size = self._lookahead.sample_bytes or 0
        if self._collator is None or size < max(LARGE_ROW_BYTES, LARGE_BYTES / len(block.indices)):
            return None
        return cast(Rows, block.scratch.setdefault("rows", Rows(self.buffers, len(block.indices))))


class Collator:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._functions = self._functions_for(None)

    def __call__(self, samples: Any, rows: Rows | None = None) -> Any:
        functions = self._functions if rows is None else self._functions_for(rows)
        if type(samples) is list and samples and type(samples[0]) is dict:
            # Shuffled rows are far apart in memory, and a loop in C overlaps the cache misses.
            fields = ((key, list(map(operator.itemgetter(key), samples))) for key in samples[0])
            return {key: stock.collate(field, collate_fn_map=functions) for key, field in fields}
        return stock.collate(samples, collate_fn_map=functions)

    def _functions_for(self, rows: Rows | None) -> dict[Any, Callable[..., Any]]:
        return {
            **stock.default_collate_fn_map,
            torch.Tensor: functools.partial(_tensors, self._buffers, rows),
            np.ndarray: functools.partial(_arrays, self._buffers, rows),
            float: functools.partial(_numbers, float, np.float64),
            int: functools.partial(_numbers, int, np.int64),
        }


def _tensors(buffers: Buffers, rows: Rows | None, column: Sequence[Any], **rest: Any) -> Any:
    first = column[0]
    if first.is_nested or first.layout is not torch.strided:
        return stock.collate_tensor_fn(column, **rest)
    if first.nbytes * len(column) >= LARGE_BYTES:
        if rows is not None and (stacked := rows.stacked(column)) is not None:
            return stacked
        usual = is_plain(first) and first.is_contiguous()
        if usual and _alike(column, type) and _alike(column, _TENSOR_TRAITS):
            out = buffers.empty((len(column), *first.shape), first.dtype)
            return torch.stack(tuple(column), 0, out=out)
    return torch.stack(column, 0)  # type: ignore[arg-type]


def _arrays(buffers: Buffers, rows: Rows | None, column: Sequence[Any], **rest: Any) -> Any:
    first = column[0]
    dtype, shape = first.dtype, first.shape
    usual = is_numeric(dtype) and first.flags.c_contiguous and min(first.strides, default=0) >= 0
    usual = usual and type(first) is np.ndarray and first.ndim
    if usual and all(_alike(column, trait) for trait in _ARRAY_TRAITS):
        with contextlib.suppress(TypeError, ValueError):  # another dtype or shape further on
            if first.nbytes * len(column) < LARGE_BYTES:
                joined = np.concatenate(column, dtype=dtype, casting="no")
                return torch.from_numpy(joined.reshape(len(column), *shape))
            if rows is not None and (stacked := rows.stacked(column)) is not None:
                return stacked
            out = buffers.empty((len(column), *shape), torch.from_numpy(np.empty(0, dtype)).dtype)
            np.stack(column, out=out.numpy(), casting="no")
            return out
    return stock.collate_numpy_array_fn(column, **rest)


def _alike(column: Sequence[Any], trait: Callable[[Any], Any]) -> bool:
    return operator.countOf(map(trait, column), trait(column[0])) == len(column)


def _numbers(kind: type, dtype: type, column: Sequence[Any], **rest: Any) -> Any:
    if set(map(type, column)) == {kind}:
        try:
            return torch.from_numpy(np.fromiter(column, dtype, len(column)))
        except OverflowError:
            pass  # for torch's own error
    return _STOCK[kind](column, **rest)


def can_gather(dataset: Any) -> bool:
    """Whether `CollateStep.gather` gives what fetching each sample and collating would."""
    while is_plain_subset(dataset):
        dataset = dataset.dataset
    if isinstance(dataset, Gatherable):
        return dataset.can_gather()
    return (
        type(dataset) is TensorDataset
        and bool(dataset.tensors)
        and all(is_plain(tensor) for tensor in dataset.tensors)
    )


def _select(tensors: Sequence[torch.Tensor], indices: list[int], buffers: Buffers) -> list[Any]:
    """Index each tensor once for the whole batch."""
    index = torch.frombuffer(array.array("q", indices), dtype=torch.int64)
    columns = []
    for tensor in tensors:
        out = None
        if tensor.nbytes * len(indices) >= LARGE_BYTES * tensor.shape[0]:
            out = buffers.empty((len(indices), *tensor.shape[1:]), tensor.dtype)
        columns.append(torch.index_select(tensor, 0, index, out=out))
    return columns
