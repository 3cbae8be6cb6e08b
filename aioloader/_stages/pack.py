"""`Pack`: joins token sequences and cuts them into blocks of one length."""

import contextlib
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from aioloader._engine.protocols import Item, Window
from aioloader._options import check_int
from aioloader._stages.chain import OrderedStage
from aioloader._util.seeds import derive

_LONGEST = 1 << 28
_TAIL = -1
"""`(_TAIL, skip, key)` is the key of a document without its first `skip` tokens."""


@dataclass(frozen=True)
class Pack(OrderedStage):
    """A stage that joins documents and cuts them into blocks of exactly `length` tokens.

    It takes 1-D token sequences, or dicts with `"input_ids"`, and gives dicts of `"input_ids"` and
    `"position_ids"`, both int64 tensors. Positions restart at 0 with each document and each block.
    Only a pass's last, short block is left out.
    """

    length: int

    def __post_init__(self) -> None:
        check_int("Pack's length", self.length, least=1)
        if self.length > _LONGEST:
            raise ValueError(f"Pack's length is {self.length:,}, and the limit is {_LONGEST:,}")
        object.__setattr__(self, "length", int(self.length))

    def open(self, seed: int) -> Window:
        return _Packer(self.length)

    def untouched(self, snapshot: Any) -> Any:
        offset, *keys = snapshot
        return [key for key in keys[bool(offset) :] if not _split(key)[0]]


class _Packer(Window):
    """A block's key is the offset into its first document, and then the documents' keys.

    Tokens are kept in the standard library's arrays, since each numpy call would let go of the GIL.
    """

    def __init__(self, length: int) -> None:
        self._length, self._positions = (
            length,
            array("q", np.arange(length, dtype=np.int64).tobytes()),
        )
        self._documents: deque[Item] = deque()
        self._offset = self._tokens = 0

    def put(self, item: Item) -> None:
        if len(tokens := _tokens_of(item.value)):
            self._documents.append(Item(tokens, *item[1:-1], None))
            self._tokens += len(tokens)

    def take(self, flush: bool) -> Item | None:
        if self._tokens - self._offset < self._length:
            return None
        block = self._block(self._offset, self._documents)
        self._offset += self._length
        while self._documents and len(self._documents[0].value) <= self._offset:
            used = len(self._documents.popleft().value)
            self._offset, self._tokens = self._offset - used, self._tokens - used
        return block

    def _block(self, offset: int, documents: Iterable[Item]) -> Item:
        used: list[Item] = []
        ids, positions = array("q"), array("q")
        for document in documents:
            start = 0 if used else offset
            ids += document.value[start : start + self._length - len(ids)]
            positions += self._positions[: len(ids) - len(positions)]
            used.append(document)
            if len(ids) == self._length:
                break
        else:
            raise RuntimeError(
                "cannot resume: a document that Pack had used is shorter now. The stages before "
                "it must give the same outputs for the same input and draws"
            )
        value = {
            "input_ids": torch.frombuffer(ids, dtype=torch.int64),
            "position_ids": torch.frombuffer(positions, dtype=torch.int64),
        }
        key, first = (offset, *[document.key for document in used]), used[0]
        position = derive(first.position, "block", offset)
        return Item(value, key, position, first.origin, 16 * self._length, None)

    def snapshot(self) -> Any:
        return self._offset, *[document.key for document in self._documents]

    @staticmethod
    def joined(snapshots: Sequence[Any]) -> Any:
        joined: list[Any] = []
        for offset, *keys in snapshots:
            if offset:
                skip, whole = _split(keys[0])
                keys[0] = _TAIL, skip + offset, whole
            joined += keys
        return 0, *joined

    def needs(self, saved: Any, wanted: set[Any]) -> set[Any]:
        return {_split(key)[1] for _, *keys in (saved, *wanted) for key in keys}

    def restore(self, saved: Any, wanted: set[Any], found: dict[Any, Item]) -> Iterator[Item]:
        found = {key: Item(_tokens_of(item.value), *item[1:]) for key, item in found.items()}
        for key in {key for _, *keys in (saved, *wanted) for key in keys}:
            skip, whole = _split(key)
            if skip and (item := found.get(whole)) is not None:
                position = derive(item.position, "tail", skip)
                found[key] = Item(item.value[skip:], (_TAIL, skip, item.key), position, *item[3:])
        for offset, *keys in wanted:
            if all(key in found for key in keys):
                yield self._block(offset, [found[key] for key in keys])
        offset, *keys = saved
        self._offset = offset if keys and keys[0] in found else 0
        for key in keys:
            if key in found:
                self.put(found[key])


def _split(key: Any) -> tuple[int, Any]:
    """The tokens to skip, and the key of the whole document."""
    return key[1:] if isinstance(key, tuple) and key[0] == _TAIL else (0, key)


def _tokens_of(sample: Any) -> "array[int]":
    """A copy, since the sample's own memory may be used again."""
    if isinstance(sample, dict | Mapping):
        if "input_ids" not in sample:
            raise TypeError(f'Pack needs "input_ids" in a dict, and this one has {list(sample)}')
        sample = sample["input_ids"]
    if isinstance(sample, list | array):
        with contextlib.suppress(TypeError, OverflowError):  # explained below
            return array("q", sample)
    if isinstance(sample, str):
        raise TypeError("Pack needs token ids and was given text; put a tokeniser before it")
    if isinstance(sample, bytes | bytearray):
        tokens = np.frombuffer(sample, np.uint8)
    else:
        tokens = sample.numpy(force=True) if torch.is_tensor(sample) else np.asarray(sample)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(
            f"Pack needs a 1-D sequence of integers, not {type(sample).__name__} of shape "
            f"{tokens.shape} and type {tokens.dtype}. Give it one document at a time; a tokeniser "
            "adds a batch dimension when it is called with return_tensors="
        )
    return array("q", tokens.astype(np.int64, copy=False).tobytes())
