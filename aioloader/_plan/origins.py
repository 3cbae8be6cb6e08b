"""Works out, on request, which samples of the source a delivered batch was made from."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from aioloader._plan.held import Origin, numbers_in
from aioloader._plan.pieces import INDEXED, Address
from aioloader._shape import is_sharded, is_stream


class Contents(NamedTuple):
    """What a batch's block knew of its samples. It only refers to the block's own lists."""

    indices: Sequence[Any]
    positions: Sequence[int]
    gone: Collection[int]
    """The slots whose samples were left out."""
    keys: Sequence[Any] | None
    """The samples' keys, if they came through a batcher."""


def origins_of(contents: Contents, dataset: Any) -> list[Any]:
    if contents.keys is None:
        pairs = enumerate(zip(contents.positions, contents.indices, strict=True))
        samples = [pair for slot, pair in pairs if slot not in contents.gone]
    else:
        found = dict.fromkeys(n for n in numbers_in(contents.keys) if isinstance(n, Origin))
        samples = [(int(at), at.fetched.substitutes.get(at, at.index)) for at in found]
    if is_sharded(dataset):
        return _in_parts([address for _, address in samples], dataset)
    return [position if is_stream(dataset) else index for position, index in samples]


def _in_parts(addresses: list[Address], dataset: Any) -> list[Any]:
    entries = {
        part: iter(_in_part([a for a in addresses if a.part == part], dataset, part))
        for part in {address.part for address in addresses}
    }
    return [next(entries[address.part]) for address in addresses]


def _in_part(addresses: list[Address], dataset: Any, part: int) -> list[Any]:
    entries: list[Any] = [a.start if a.end == INDEXED else a.number for a in addresses]
    if is_sharded(leaf := dataset.leaves[part]):
        entries = list(
            zip([a.name for a in addresses], leaf.record_numbers(addresses), strict=True)
        )
    for label in reversed(dataset.leaf_paths[part]):
        entries = [(label, entry) for entry in entries]
    return entries
