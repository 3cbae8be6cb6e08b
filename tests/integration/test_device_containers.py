"""Other libraries' containers under `device=`, with their own `to` as the oracle."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding

from aioloader import AioLoader


def on_meta(batch):
    return next(iter(AioLoader([0], collate_fn=lambda _: {"a": batch}, device="meta")))["a"]


@tensorclass
class Step:
    x: torch.Tensor


def nested(device=None):
    return TensorDict({"x": torch.ones(2), "in": {"y": torch.ones(2)}}, [2], device=device)


@pytest.mark.parametrize(
    "make",
    [
        nested,
        lambda: nested("cpu"),
        lambda: nested("cpu").lock_(),
        lambda: lazy_stack([nested("cpu"), nested("cpu")]),
        lambda: Step(torch.ones(2), batch_size=[2], device="cpu"),
    ],
)
def test_a_tensordict_is_moved_by_its_own_to(make):
    original = make()
    moved, theirs = on_meta(original), make().to("meta")
    assert (type(moved), moved.device, moved.shape) == (type(theirs), theirs.device, theirs.shape)
    assert moved.get("x").is_meta and original.get("x").is_cpu


def test_a_batch_encoding_is_moved_with_its_lists_and_not_in_place():
    original = BatchEncoding({"ids": torch.ones(2), "crops": [torch.ones(1)]})
    moved = on_meta(original)
    assert type(moved) is BatchEncoding and moved["ids"].is_meta and moved["crops"][0].is_meta
    assert original["ids"].is_cpu


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    moved = on_meta(pack_sequence([torch.ones(2)]))
    assert moved.data.is_meta and moved.batch_sizes.is_cpu
