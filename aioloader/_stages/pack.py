"""`Pack`: joins token sequences into blocks of one length."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from aioloader._engine.protocols import Item, Window
from aioloader._options import check_int
from aioloader._stages.chain import OrderedStage
from aioloader._stages.pack_whole import WholePacker
from aioloader._stages.token_fields import Example, TokenFields, checked_pad
from aioloader._util.seeds import derive

_LONGEST = 1 << 28
_DEFAULT_WINDOW = 1024
_TAIL = -1
"""`(_TAIL, skip, key)` is the key of a document without its first `skip` tokens."""


@dataclass(frozen=True, repr=False)
class Pack(OrderedStage):
    """A stage that joins token sequences into blocks of exactly `length` tokens.

    It takes 1-D token sequences, or dicts with `"input_ids"`, and gives dicts of `"input_ids"` and
    `"position_ids"`, both int64 tensors. Positions restart at 0 with each sequence and each block.

    Args:
        length: The tokens in a block.
        split: Cut sequences where a block ends, and leave out a pass's last, short block. With
            `False`, whole ones are fitted into blocks, the rest is padded, and none is left out.
        pad: The per-token fields to keep, each with the value that fills it. The first entry of
            each sequence's `"labels"` becomes that value too.
        window: With `split=False`, how many sequences a block is chosen from.
    """

    length: int
    _: KW_ONLY
    split: bool = True
    pad: Mapping[str, float] | None = field(default=None, hash=False)
    window: int = _DEFAULT_WINDOW

    def __post_init__(self) -> None:
        for name in ("length", "window"):
            check_int(f"Pack's {name}", getattr(self, name), least=1)
            object.__setattr__(self, name, int(getattr(self, name)))
        if self.length > _LONGEST:
            raise ValueError(f"Pack's length is {self.length:,}, and the limit is {_LONGEST:,}")
        if not isinstance(self.split, bool):
            raise TypeError(f"Pack's split must be True or False, not {self.split!r}")
        if self.pad is not None:
            object.__setattr__(self, "pad", checked_pad(self.pad))
        if not self.split and "input_ids" not in (self.pad or ()):
            raise ValueError(
                "with split=False, Pack needs the token that fills the rest of a block; give "
                'pad={"input_ids": eos_token_id}, and any other fields to keep'
            )
        if self.split and self.window != _DEFAULT_WINDOW:
            raise ValueError("Pack's window is for choosing whole examples; add split=False")

    def open(self, seed: int) -> Window:
        fields = TokenFields(self.length, self.pad or {})
        return _Packer(fields) if self.split else WholePacker(fields, self.window)

    def untouched(self, snapshot: Any) -> Any:
        if not self.split:
            return snapshot
        offset, *keys = snapshot
        return [key for key in keys[bool(offset) :] if not _split(key)[0]]

    def __repr__(self) -> str:
        """Stored checkpoints hold this text."""
        whole = "" if self.split else f", split=False, window={self.window}"
        pad = f", pad={dict(sorted(self.pad.items()))}" if self.pad else ""
        return f"{type(self).__qualname__}(length={self.length}{whole}{pad})"


class _Packer(Window):
    """A block's key is the offset into its first document, and then the documents' keys."""

    def __init__(self, fields: TokenFields) -> None:
        self._fields, self._length = fields, fields.length
        self._documents: deque[Item] = deque()
        self._offset = self._tokens = 0

    def put(self, item: Item) -> None:
        self._hold(Item(self._fields.read(item.value), *item[1:-1], None))

    def _hold(self, document: Item) -> None:
        if tokens := len(document.value[0]):
            self._documents.append(document)
            self._tokens += tokens

    def take(self, flush: bool) -> Item | None:
        if self._tokens - self._offset < self._length:
            return None
        block = self._block(self._offset, self._documents)
        self._offset += self._length
        while self._documents and len(self._documents[0].value[0]) <= self._offset:
            used = len(self._documents.popleft().value[0])
            self._offset, self._tokens = self._offset - used, self._tokens - used
        return block

    def _block(self, offset: int, documents: Iterable[Item]) -> Item:
        used: list[Item] = []
        stretches: list[Example] = []
        room = self._length
        for document in documents:
            start = 0 if used else offset
            stretches.append([values[start : start + room] for values in document.value])
            used.append(document)
            if not (room := room - len(stretches[-1][0])):
                break
        else:
            raise RuntimeError(
                "cannot resume: a document that Pack had used is shorter now. The stages before "
                "it must give the same outputs for the same input and draws"
            )
        key, first = (offset, *[document.key for document in used]), used[0]
        value, position = self._fields.block(stretches), derive(first.position, "block", offset)
        return Item(value, key, position, first.origin, self._fields.block_bytes, None)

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
        found = {key: Item(self._fields.read(item.value), *item[1:]) for key, item in found.items()}
        for key in {key for _, *keys in (saved, *wanted) for key in keys}:
            skip, whole = _split(key)
            if skip and (item := found.get(whole)) is not None:
                position = derive(item.position, "tail", skip)
                tail = [values[skip:] for values in item.value]
                found[key] = Item(tail, (_TAIL, skip, item.key), position, *item[3:])
        for offset, *keys in wanted:
            if all(key in found for key in keys):
                yield self._block(offset, [found[key] for key in keys])
        offset, *keys = saved
        self._offset = offset if keys and keys[0] in found else 0
        for key in keys:
            if key in found:
                self._hold(found[key])


def _split(key: Any) -> tuple[int, Any]:
    """The tokens to skip, and the key of the whole document."""
    return key[1:] if isinstance(key, tuple) and key[0] == _TAIL else (0, key)
