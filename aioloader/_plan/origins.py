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
    return [entry for address in addresses for entry in next(entries[address.part])]


def _in_part(addresses: list[Address], dataset: Any, part: int) -> list[list[Any]]:
    """Each address's entries: one, or for a batch of rows one a row."""
    entries: list[Any] = [a.start if a.end == INDEXED else a.number for a in addresses]
    if is_sharded(leaf := dataset.leaves[part]):
        entries = list(
            zip([a.name for a in addresses], leaf.record_numbers(addresses), strict=True)
        )
    pairs = zip(addresses, entries, strict=True)
    lists: list[list[Any]] = [a.rows.listed() if a.rows else [entry] for a, entry in pairs]
    for label in reversed(dataset.leaf_paths[part]):
        lists = [[(label, entry) for entry in some] for some in lists]
    return lists
