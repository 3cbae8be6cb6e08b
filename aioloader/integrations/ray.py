"""Ray Train's `prepare_data_loader`, for an AioLoader."""

import copy
from typing import TypeVar

import ray.train
import ray.train.torch
from torch.utils.data.dataloader import _InfiniteConstantSampler

from aioloader import AioLoader

__all__ = ["prepare_data_loader"]

T = TypeVar("T")


def prepare_data_loader(
    data_loader: AioLoader[T],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> AioLoader[T]:
    """Return a copy that reads this worker's share and delivers it on this worker's device.

    A `shard=` or `device=` that the loader already has is kept. As in Ray's own function, an
    iterable dataset is taken to be split already; give the loader `shard=True` if it is not.
    With `auto_transfer=False`, a batch is copied when it is asked for, on the current stream.
    """
    if not isinstance(data_loader, AioLoader):
        raise TypeError(
            f"expected an AioLoader, not {type(data_loader)}; a DataLoader goes to "
            "ray.train.torch.prepare_data_loader"
        )
    context = ray.train.get_context()
    share = context.get_world_rank(), context.get_world_size()
    loader = copy.copy(data_loader)
    stream = isinstance(loader.sampler, _InfiniteConstantSampler)
    if add_dist_sampler and loader.shard is None and not stream:
        loader.shard = share
    if move_to_device and loader.device is None:
        loader.device = ray.train.torch.get_device()
    if not auto_transfer:
        loader._copy_on_demand()
    return loader
